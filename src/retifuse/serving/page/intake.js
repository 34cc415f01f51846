// Uploads the files that are dropped or chosen, and shows the progress.
import { dismissal, warn, withdraw } from "./alerts.js";
import { $, count, element, pause } from "./dom.js";
import { RETRY_MILLISECONDS, attempt, call, setTrouble } from "./server.js";

const SENDERS = 3;
const OUTCOMES = { added: "added", known: "added before", passed_over: "skipped", failed: "failed" };
const waiting = [];
let uploads = []; // each { name, file }, and in the end its `outcome`
const unfinished = new Set(); // { folder, id } for each case that may still get more slices
let senders = 0;
let maxBytes = Infinity;
let onAdded;

export const isSending = () => uploads.some((upload) => !upload.outcome);

export function startIntake(callback) {
  onAdded = callback;
  for (const button of document.querySelectorAll("[data-choose]")) button.onclick = () => $(button.dataset.choose).click();
  for (const input of [$("files"), $("folder")]) {
    input.onchange = () => {
      take(chosen(input.files));
      input.value = "";
    };
  }
  $("intake-summary").onclick = showDetails;
  addEventListener("dragover", (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  addEventListener("drop", async (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
    take(entries.includes(null) ? chosen(event.dataTransfer.files) : (await Promise.all(entries.map(walk))).flat());
  });
}

const chosen = (files) => [...files].map((file) => ({ file, name: file.webkitRelativePath || file.name }));

async function walk(entry) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ name, file: await new Promise((...ends) => entry.file(...ends)) }];
    const [reader, found] = [entry.createReader(), []];
    for (;;) {
      const some = await new Promise((...ends) => reader.readEntries(...ends));
      if (!some.length) return found.flat();
      found.push(...(await Promise.all(some.map(walk))));
    }
  } catch {
    return [{ name, file: null }]; // it will be reported as unreadable
  }
}

async function take(given) {
  if (!given.length) return;
  const names = new Set(given.map(({ name }) => name));
  const stays = isSending() ? () => true : ({ outcome }) => outcome === "failed";
  uploads = [...uploads.filter((one) => stays(one) && !(one.outcome === "failed" && names.has(one.name))), ...given];
  showProgress();
  try {
    const rules = await call("workspace/intake", { json: [...names] });
    const unwanted = new Set(rules.passed_over);
    maxBytes = rules.max_bytes;
    for (const upload of given) {
      if (unwanted.has(upload.name)) upload.outcome = "passed_over";
      else waiting.push(upload);
    }
  } catch (error) {
    for (const upload of given) Object.assign(upload, { outcome: "failed", cause: error.message });
  }
  showProgress();
  for (let free = SENDERS - senders; free > 0; free--) keepSending();
}

async function keepSending() {
  senders++;
  while (waiting.length) {
    const upload = waiting.shift();
    try {
      await send(upload);
      setTrouble(upload, null);
    } catch (error) {
      setTrouble(upload, error.isTemporary && error);
      if (error.isTemporary) {
        waiting.push(upload); // last, so that one bad file holds up no other
        await pause(RETRY_MILLISECONDS);
      } else Object.assign(upload, { outcome: "failed", cause: error.message });
    }
    showProgress();
  }
  senders--;
  if (!isSending()) await completeSeries();
}

const folderOf = (name) => name.slice(0, name.lastIndexOf("/") + 1);

// The server clears no DICOM series until it has all files. A file that failed may be one of them.
async function completeSeries() {
  const failed = new Set(uploads.filter(({ outcome }) => outcome === "failed").map(({ name }) => folderOf(name)));
  const held = new Set([...unfinished].filter(({ folder }) => failed.has(folder)).map(({ id }) => id));
  const complete = [...unfinished].filter(({ id }) => !held.has(id));
  for (const one of complete) unfinished.delete(one);
  await call("workspace/complete", { json: complete.map(({ id }) => id) });
  onAdded();
}

async function send(upload) {
  const { file, name } = upload;
  // A browser reports a file that it cannot read as a network error, so it is tried out first.
  try {
    await (file.size ? file.slice(0, 1) : file).arrayBuffer(); // one that is gone may have the size 0
  } catch {
    throw new Error("It cannot be read, or was moved or changed after you chose it. Add it again.");
  }
  if (file.size + 4096 > maxBytes) throw new Error(`It is larger than the server's limit of ${maxBytes / 2 ** 20} MB.`);
  const body = new FormData();
  body.append("files", file, name);
  const [{ outcome, cases }] = await attempt("workspace/files?more=true", { method: "POST", body });
  for (const { id } of cases) unfinished.add({ folder: folderOf(name), id });
  Object.assign(upload, { outcome, cause: outcome === "known" && `It is already in the case ${cases[0]?.name}.` });
  onAdded();
}

let isDrawDue = false;

function showProgress() {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    const groups = Object.groupBy(uploads, ({ outcome }) => outcome ?? "waiting");
    const parts = Object.entries({ ...OUTCOMES, waiting: "waiting" }).filter(([key]) => groups[key]);
    $("intake").hidden = false;
    Object.assign($("progress"), { max: uploads.length, hidden: !groups.waiting });
    $("progress").value = uploads.length - (groups.waiting?.length ?? 0);
    $("intake-summary").textContent = `Files: ${parts.map(([key, words]) => `${groups[key].length} ${words}`).join(", ")}`;
    $("intake-summary").disabled = !(groups.known || groups.passed_over || groups.failed);
    showFailures(groups.failed ?? []);
  }, 100);
}

let failuresShown = 0;

function showFailures(failed) {
  if (failed.length === failuresShown) return; // once dismissed, it stays away until there is news
  failuresShown = failed.length;
  if (!failed.length) return withdraw("intake");
  const others = failed.length > 1 ? ` and ${count(failed.length - 1, "other file")} were` : " was";
  const retry = () => {
    failuresShown = 0;
    withdraw("intake");
    take(failed.map(({ name, file }) => ({ name, file })));
  };
  const buttons = [element("button", { onclick: showDetails }, "Details"), element("button", { onclick: retry }, "Try again")];
  warn("intake", `${failed[0].name}${others} not added. ${failed[0].cause}`, ...buttons, dismissal("intake"));
}

function showDetails() {
  const rows = ["failed", "known", "passed_over"].flatMap((kind) => uploads.filter(({ outcome }) => outcome === kind));
  $("intake-details").querySelector("dl").replaceChildren(
    ...rows.slice(0, 2000).flatMap(({ name, cause }) => [
      element("dt", {}, name),
      element("dd", {}, cause || "Skipped, because it is a hidden file, an overlay made by retifuse, or not an image."),
    ]),
  );
  $("intake-details").showModal();
}
