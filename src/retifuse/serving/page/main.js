// Which case is open, and recording its reading.
import { report, warn, withdraw } from "./alerts.js";
import { deleteCases, reader, startDialogs } from "./dialogs.js";
import { $ } from "./dom.js";
import { isSending, startIntake } from "./intake.js";
import { startKeys } from "./keys.js";
import { drawControls, drawHeading, showPanel, startPanel } from "./panel.js";
import { call } from "./server.js";
import { goToSlice, pictureState, prefetch, showPictures, startViewer } from "./viewer.js";
import { filterQuery, markOpen, neighbour, refresh, startWorklist } from "./worklist.js";

const visited = []; // the cases that were open before
const skipped = new Set(); // left with Next, so that it does not lead straight back to them
let open = null;
let isMoving = false;
let unsaved = 0;
let queue = Promise.resolve();

// Saving and moving on happen in the order in which they were asked for.
function enqueue(work) {
  queue = queue.then(work).catch((error) => report("case", error.message));
}

// Nobody may grade a picture that is not on the screen.
const access = () => (isMoving ? "none" : { shown: "any", missing: "ungradable", loading: "none" }[pictureState]);

const fetchCase = (id) => call(`workspace/cases/${id}`);
const fetchNext = (...more) => call(`workspace/next?${filterQuery()}`, { json: [...skipped, ...more] });

// `find` gives the case to open; null to close the open one; undefined to stay.
function move(find) {
  if (isMoving) return;
  $("note").blur(); // which saves it
  isMoving = true;
  $("case").ariaBusy = "true";
  drawControls();
  enqueue(async () => {
    try {
      const found = await find();
      if (found !== undefined) show(found);
    } finally {
      isMoving = false;
      $("case").ariaBusy = "false";
      drawControls();
    }
  });
}

function show(one) {
  if (open && one && open.id !== visited.at(-1)) visited.push(open.id);
  open = one;
  withdraw("end");
  $("case").hidden = !one;
  $("empty").hidden = Boolean(one);
  history.replaceState(null, "", one ? `#${one.id}` : location.pathname);
  if (one) showPanel(one);
  const isShown = showPictures(one);
  markOpen(one?.id ?? 0);
  // Only afterwards, so that the next case's picture does not delay this one.
  if (one) isShown.then(() => fetchNext(one.id)).then((ahead) => ahead && prefetch(ahead), () => {});
}

function choose(id) {
  setShown("list", false);
  if (id) move(() => fetchCase(id));
}

function next() {
  move(async () => {
    if (open) skipped.add(open.id);
    else skipped.clear();
    const found = await fetchNext();
    if (found || !open) return found;
    skipped.clear();
    const isListed = filterQuery().get("reviewed") === "true";
    const hasSkipped = !isListed && (await fetchNext(open.id));
    const words = isListed ? "This is the last case in the list." : "No other case in this list waits for review.";
    report("end", hasSkipped ? "Only cases that you skipped are left. Press Next again to return to them." : words);
  });
}

function back() {
  move(async () => {
    if (!visited.length) return undefined;
    const found = await fetchCase(visited.pop());
    open = null; // so that it is not added to `visited`
    return found;
  });
}

// A DICOM series grows while its files arrive.
function update(one, latest) {
  const hasGrown = latest && latest.version !== one.version;
  Object.assign(one, latest);
  if (hasGrown && one === open) showPictures(one);
}

let isReloading = false;

function reloadOpenCase() {
  if (isReloading) return;
  isReloading = true;
  enqueue(async () => {
    const one = open;
    const latest = one && (await fetchCase(one.id).catch(() => null));
    isReloading = false;
    if (!latest || unsaved) return;
    update(one, latest);
    showPanel(one);
  });
}

// Sends a change to the open case. While the server is away, it waits and says so.
function change(send) {
  const one = open;
  unsaved++;
  const slow = setTimeout(() => warn("saving", "Your last reading is not saved yet. Keep this page open."), 2000);
  enqueue(async () => {
    try {
      update(one, await send(one));
      withdraw("case");
    } catch (error) {
      report("case", `Not saved. ${error.message}`);
      if (error.status === 409) update(one, await fetchCase(one.id));
    } finally {
      clearTimeout(slow);
      if (!--unsaved) withdraw("saving");
      if (one === open && !unsaved) showPanel(one);
      refresh();
    }
  });
}

function read(reading) {
  const { version } = open;
  change(async ({ id, readings }) => {
    const name = await reader();
    if (!name) throw new Error("A reading needs its reader's name.");
    return call(`workspace/cases/${id}/readings`, { json: { ...reading, reader: name, version, replaces: readings.at(-1)?.id } });
  });
}

function undo() {
  skipped.delete(open.id);
  change(({ id, readings }) => readings.length && call(`workspace/cases/${id}/readings/${readings.at(-1).id}`, { method: "DELETE" }));
}

function otherPicture() {
  const ids = open?.patient.cases.map(({ id }) => id) ?? [];
  if (ids.length > 1) choose(ids[(ids.indexOf(open.id) + 1) % ids.length]);
}

function onLoad({ patients, counts, is_empty, folder }) {
  for (const place of document.querySelectorAll(".folder")) if (place.textContent !== folder) place.textContent = folder;
  $("empty-title").textContent = is_empty ? "No cases yet" : "No case is open";
  if (!is_empty && !counts.unreviewed && !$("search").value) $("empty-title").textContent = "Nothing waits for review";
  if (!open && counts.unreviewed && filterQuery().get("reviewed") !== "true") next();
  else if (!open && !isMoving) $("empty").hidden = false;
  const own = open && patients.find(({ cases }) => cases.some(({ id }) => id === open.id));
  if (own && JSON.stringify(own) !== JSON.stringify(open.patient)) drawHeading(own);
  const listed = own?.cases.find(({ id }) => id === open.id);
  if (listed && (listed.version !== open.version || listed.model_action !== open.model_action)) reloadOpenCase();
}

function onDeleted(ids) {
  const gone = new Set(ids);
  visited.splice(0, Infinity, ...visited.filter((id) => !gone.has(id)));
  if (gone.has(open?.id)) show(null);
  else refresh();
}

// On a small screen, these parts take room only when they are asked for.
function setShown(part, isOn) {
  document.body.classList.toggle(`with-${part}`, isOn);
  $(`toggle-${part}`).ariaExpanded = String(isOn);
}

for (const part of ["list", "menu", "details"]) $(`toggle-${part}`).onclick = () => setShown(part, $(`toggle-${part}`).ariaExpanded !== "true");
$("menu").onclick = () => setShown("menu", false);
$("next").onclick = next;
$("back").onclick = back;
$("undo").onclick = undo;
$("delete-case").onclick = () => deleteCases([open.id], open.name);
addEventListener("beforeunload", (event) => (unsaved || isSending()) && event.preventDefault());
addEventListener("unhandledrejection", ({ reason }) => report("case", reason.message));

startPanel({ access, onRead: read, onChoose: choose });
startViewer(drawControls);
startKeys({ stepInList: (by) => choose(neighbour(by)), otherPicture, goToSlice: (index) => open && goToSlice(index) });
startIntake(refresh);
startDialogs(onDeleted);
if (/^#\d+$/.test(location.hash)) move(() => fetchCase(location.hash.slice(1)).catch(() => null));
startWorklist({ onChoose: choose, onLoad, onFilter: () => skipped.clear() });
