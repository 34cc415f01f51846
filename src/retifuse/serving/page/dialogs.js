// Downloads, the workspace and deleting from it, the models' cards, and the reader's name.
import { $, MODALITIES, ask, count, element } from "./dom.js";
import { call } from "./server.js";
import { filterQuery } from "./worklist.js";

const LABEL_KINDS = { fundus: "photographs", oct: "B-scans", volumes: "volumes" };
let onDeleted;

export function startDialogs(callback) {
  onDeleted = callback;
  $("open-downloads").onclick = showDownloads;
  $("open-workspace").onclick = showWorkspace;
  $("open-cards").onclick = showCards;
  $("change-reader").onclick = askForReader;
  showReader();
}

function showReader() {
  $("change-reader").textContent = `Reader: ${localStorage.reader ?? "not set"}`;
}

async function askForReader() {
  $("reader-name").value = localStorage.reader ?? "";
  if (await ask($("reader"))) localStorage.reader = $("reader-name").value.trim();
  showReader();
}

// Undefined if no name is given.
export async function reader() {
  if (!localStorage.reader) await askForReader();
  showReader(); // another tab may have changed it
  return localStorage.reader;
}

async function download(name) {
  const href = URL.createObjectURL(await call(`workspace/${name}`));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function showDownloads() {
  const { cases, referrals, undecided, labels } = await call("workspace");
  const entry = (title, file, text) => [
    element("dt", {}, element("button", { onclick: () => download(file) }, title)),
    element("dd", {}, text),
  ];
  const caution = undecided ? ` It does not include the ${count(undecided, "case")} with the action Review.` : "";
  $("tables").replaceChildren(
    ...entry("Referral list", "referrals.csv", `${count(referrals, "case")} to refer, photographs and OCT together.${caution}`),
    ...entry("All results", "results.csv", `${count(cases, "case")}, with each slice and every probability.`),
    ...Object.entries(labels).flatMap(([kind, n]) =>
      entry(`Labels of ${LABEL_KINDS[kind]}`, `reviewed-${kind}.csv`, `${count(n, "reviewed case")}, for retifuse ${kind === "volumes" ? "evaluate" : "train, evaluate and calibrate"}.`)),
  );
  $("downloads").showModal();
}

// The ids are fixed before the question is asked, so a case that arrives meanwhile is safe.
export async function deleteCases(ids, subject = count(ids.length, "case")) {
  $("deletion-title").textContent = `Delete ${subject}?`;
  if (!(await ask($("deletion")))) return;
  await call("workspace/deletions", { json: ids });
  $("workspace").close();
  onDeleted(ids);
}

async function showWorkspace() {
  const paths = ["workspace", `workspace/cases?${filterQuery()}`, "workspace/cases"];
  const [{ bytes }, listed, all] = await Promise.all(paths.map((path) => call(path)));
  $("contents").textContent = `${count(all.length, "case")}, ${Math.ceil(bytes / 2 ** 20).toLocaleString("en")} MB`;
  const offer = (id, ids, textContent) => Object.assign($(id), { textContent, disabled: !ids.length, onclick: () => deleteCases(ids) });
  const chosen = [...document.querySelectorAll(".filter [aria-pressed=true]")].map((chip) => chip.lastChild.textContent.trim());
  const terms = [...chosen, $("search").value.trim() && `“${$("search").value.trim()}”`].filter(Boolean).join(", ");
  offer("delete-listed", listed, `Delete ${count(listed.length, "case")}: ${terms}`);
  offer("delete-all", all, "Delete everything");
  $("workspace").showModal();
}

// The server has escaped all markup in a card's text.
async function showCards() {
  const models = await call("models");
  const heading = ({ modality }) => element("h2", {}, `The ${modality === "oct" ? MODALITIES.oct : modality} model`);
  const row = ([name, value]) => element("tr", {}, element("th", {}, name), element("td", {}, value));
  const limits = ({ facts, card_html }) =>
    card_html.limits
      ? element("div", { className: "flag", innerHTML: card_html.limits })
      : element("p", { className: "flag" }, `This model has no card that states its limits. ${facts.Notes ?? ""}`);
  const rest = ({ facts, card_html }) => [element("div", { innerHTML: card_html.rest }), element("table", {}, ...Object.entries(facts).map(row))];
  $("cards").lastElementChild.replaceChildren(
    ...models.map((model) => element("article", {}, heading(model), limits(model))),
    ...models.map((model) => element("article", {}, heading(model), ...rest(model))),
  );
  $("cards").showModal();
}
