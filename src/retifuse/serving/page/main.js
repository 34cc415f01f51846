// The worklist: sending files, choosing a case, and keeping the reader's labels.
import { byUrgency, casesOf, models, title, tone } from "./cases.js";
import { $, element } from "./dom.js";
import { chosen, dropped, isWanted } from "./intake.js";
import { call } from "./server.js";
import { downloadLabels, downloadResults } from "./tables.js";
import { showCase } from "./viewer.js";

const SENDERS = 4;
const cases = [];
const waiting = [];
const counts = { taken: 0, done: 0, passedOver: 0, senders: 0 };
let open = null;
let hasUnsavedReadings = false;

const ready = call("v1/models").then((found) => models.push(...found));

function take(uploads) {
  const wanted = uploads.filter(isWanted);
  counts.passedOver += uploads.length - wanted.length;
  counts.taken += wanted.length;
  wanted.forEach((upload) => waiting.push(upload));
  $("trouble").hidden = true;
  showProgress();
  for (let free = SENDERS - counts.senders; free > 0; free--) send();
}

async function send() {
  counts.senders++;
  await ready;
  while (waiting.length && $("trouble").hidden) {
    const upload = waiting.shift();
    try {
      add(casesOf(upload, await call("v1/predict?roles=true", "files", upload.file, upload.name)));
    } catch (error) {
      if (error.isFinal) {
        add(casesOf(upload, [{ file: upload.name, status: "error", reason: error.message }]));
      } else {
        waiting.push(upload);
        $("trouble").firstChild.textContent = `${upload.name} could not be sent. Is the server running?`;
        $("trouble").hidden = false;
      }
    }
  }
  if (!--counts.senders && !open && cases.length) choose(cases[0]);
}

function add(found) {
  for (const one of found) {
    one.button = element("button", { className: tone(one.answer), onclick: () => choose(one) });
    describe(one);
    const place = cases.findLastIndex((other) => byUrgency(other, one) <= 0) + 1;
    $("worklist").insertBefore(element("li", {}, one.button), cases[place]?.button.parentNode ?? null);
    cases.splice(place, 0, one);
  }
  counts.done++;
  showProgress();
}

function describe({ button, answer, name, reading, slices }) {
  const review = reading && (reading === answer.label ? "✓ confirmed" : `→ ${reading}`);
  const extras = [
    answer.action,
    answer.status === "uncertain" && "uncertain",
    slices.length > 1 && `${slices.length} slices`,
  ];
  button.replaceChildren(
    element("i", {}, review),
    element("b", {}, title(answer)),
    ...extras.filter(Boolean).map((word) => ` · ${word}`),
    element("small", {}, name),
  );
}

function showProgress() {
  const { taken, done, passedOver } = counts;
  Object.assign($("progress"), { max: taken || 1, value: done, hidden: done === taken });
  const reviewed = cases.filter((one) => one.reading).length;
  const parts = [
    `${done} of ${taken} files done`,
    passedOver && `${passedOver} other files passed over`,
    reviewed && `${reviewed} reviewed${hasUnsavedReadings ? ", not yet downloaded" : ""}`,
  ];
  $("summary").textContent = parts.filter(Boolean).join("; ") + ".";
  $("downloads").hidden = !cases.length;
  $("download-labels").disabled = !reviewed;
}

function choose(one) {
  if (!one) return;
  open?.button.removeAttribute("aria-current");
  open = one;
  one.button.setAttribute("aria-current", "true");
  one.button.scrollIntoView({ block: "nearest" });
  showCase(one);
}

function read(label) {
  open.reading = $("correction").value = label;
  hasUnsavedReadings = true;
  describe(open);
  showProgress();
}

function showCards() {
  const row = (cells) => element("tr", {}, element("th", {}, cells[0]), element("td", {}, cells[1]));
  $("cards").lastChild.replaceChildren(
    ...models.flatMap(({ modality, facts, card }) => [
      element("h2", {}, modality === "oct" ? "OCT" : "Fundus"),
      element("table", {}, ...Object.entries(facts).map(row)),
      element("pre", {}, card),
    ]),
  );
  $("cards").showModal();
}

for (const kind of ["files", "folder"]) {
  $(`choose-${kind}`).onclick = () => $(kind).click();
  $(kind).onchange = ({ target }) => {
    take(chosen(target.files));
    target.value = "";
  };
}
$("about").onclick = showCards;
$("retry").onclick = () => take([]);
$("confirm").onclick = () => read(open.answer.label);
$("correction").onchange = ({ target }) => read(target.value);
$("download-results").onclick = () => downloadResults(cases);
$("download-labels").onclick = () => {
  downloadLabels(cases);
  hasUnsavedReadings = false;
  showProgress();
};

addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", async (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  take(await dropped(event.dataTransfer));
});
addEventListener("beforeunload", (event) => {
  if (hasUnsavedReadings) event.preventDefault();
});
addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select") || document.querySelector("dialog[open]");
  if (!open || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = (by) => choose(cases[cases.indexOf(open) + by]);
  const keys = { j: () => step(1), k: () => step(-1), h: () => $("heat").click(), c: () => $("confirm").click() };
  keys[event.key.toLowerCase()]?.();
});
