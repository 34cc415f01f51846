// The list of patients, with its search and filters. The server orders and counts.
import { $, ACTIONS, MODALITIES, badge, capital, count, element, fill, joined, path, toneOf } from "./dom.js";
import { attempt, setTrouble } from "./server.js";

const POLL_MILLISECONDS = 3000; // for the DICOM node's cases, and for other readers' work
const STATES = { unreviewed: ["To review", "false"], reviewed: ["Reviewed", "true"], all: ["All", ""] };
const filter = { search: "", action: "", reviewed: "false" };
let page = 0;
let openId = 0;
let latest = { patients: [] };
let drawn = "";
let handlers;

export const filterQuery = () => new URLSearchParams(Object.entries(filter).filter(([, value]) => value));

export function startWorklist(callbacks) {
  handlers = callbacks;
  $("search").oninput = () => narrow({ search: $("search").value.trim() });
  $("page-back").onclick = () => turnTo(page - 1);
  $("page-on").onclick = () => turnTo(page + 1);
  setInterval(() => document.hidden || refresh(), POLL_MILLISECONDS);
  refresh();
}

export function markOpen(id) {
  openId = id;
  for (const button of $("worklist").querySelectorAll("button")) button.ariaCurrent = String(button.name === String(id));
  $("worklist").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  refresh();
}

export function neighbour(by) {
  const ids = latest.patients.flatMap(({ cases }) => cases.map(({ id }) => id));
  return ids[ids.indexOf(openId) + by];
}

function narrow(change) {
  Object.assign(filter, change);
  handlers.onFilter();
  turnTo(0);
}

function turnTo(number) {
  page = Math.max(0, number);
  $("worklist").scrollTop = 0;
  refresh();
}

let isLoading = false;
let isStale = false;

// One request at a time, however often this is called.
export async function refresh() {
  isStale = true;
  if (isLoading) return;
  isLoading = true;
  while (isStale) {
    isStale = false;
    try {
      // A case that was just read stays in view, but a search shows only what it finds.
      const keep = filter.search || filter.action || filter.reviewed === "true" ? 0 : openId;
      const query = `${filterQuery()}&keep=${keep}&page=${page}`;
      latest = await attempt(`workspace/worklist?${query}`, { signal: AbortSignal.timeout(30_000) });
      setTrouble(refresh, null);
      if (page && !latest.patients.length) turnTo(0);
      draw();
      handlers.onLoad(latest);
    } catch (error) {
      setTrouble(refresh, error);
    }
  }
  isLoading = false;
}

function draw() {
  const state = JSON.stringify([latest, filter, page]);
  if (state === drawn || !latest.counts) return;
  drawn = state;
  const { patients, pages, counts, is_empty } = latest;
  const chip = (name, title, n, isOn, change) =>
    element(
      "button",
      { name, className: name, ariaPressed: String(isOn), onclick: () => narrow(change) },
      element("b", {}, n.toLocaleString("en")),
      ` ${title}`,
    );
  const totals = { ...counts, all: counts.unreviewed + counts.reviewed };
  fill($("state-filter"), Object.entries(STATES).map(([name, [title, reviewed]]) =>
    chip(name, title, totals[name], filter.reviewed === reviewed, { reviewed })));
  fill($("action-filter"), Object.entries(ACTIONS).map(([name, title]) => {
    const isOn = filter.action === name;
    return (name !== "none" || counts.none || isOn) && chip(name, title, counts[name], isOn, { action: isOn ? "" : name });
  }));
  $("to-review").textContent = counts.unreviewed.toLocaleString("en");
  const nothing = element("li", { className: "soft" }, is_empty ? "No cases yet." : "No case matches.");
  fill($("worklist"), patients.length ? patients.map(patientItem) : [nothing]);
  $("pager").hidden = pages < 2;
  $("page").textContent = `Page ${page + 1} of ${pages}`;
  $("page-back").disabled = !page;
  $("page-on").disabled = page + 1 >= pages;
}

function patientItem({ id, issuer, action, reason, cases, more }) {
  const mark = Object.assign(badge(action), { title: reason });
  if (new Set(cases.map(({ date }) => date)).size > 1) mark.prepend("Latest visit: ");
  return element(
    "li",
    {},
    id && element("h3", {}, element("span", {}, joined(`Patient ${id}`, issuer)), mark),
    ...cases.map(caseButton),
    more && element("p", { className: "soft" }, `and ${count(more, "more case")}`),
  );
}

function caseButton(one) {
  const where = joined(one.eye && capital(one.eye), one.modality === "oct" && MODALITIES.oct, one.date);
  return element(
    "button",
    { name: one.id, className: toneOf(one.action), ariaCurrent: String(one.id === openId), onclick: () => handlers.onChoose(one.id) },
    element("b", {}, one.title),
    element("em", {}, one.is_reviewed && element("span", { title: "Reviewed" }, "✓ "), ACTIONS[toneOf(one.action)]),
    element("small", {}, where && element("span", {}, where), path(one.name)),
  );
}
