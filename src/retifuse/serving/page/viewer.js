// The open case's pictures: which slice and layer are shown, and fetching them.
import { $, COLOURS, capital, pause, percent, swatch } from "./dom.js";
import { showMarks, startMarks } from "./marks.js";
import { call } from "./server.js";
import * as stage from "./stage.js";

const KEPT_PREVIEWS = 24;
const PREFETCHED_SLICES = [1, -1, 2, 3, 4, -2, -3, -4]; // counted from the one that is shown
const WHEEL_STEP = 50;
const previews = new Map();
let open = null;
let index = 0;
let slices = [];
let shown = null; // { index, picture }
let wantedLayer = ""; // it stays from case to case
let layers = new Map();
let layerRequest = new AbortController();
let onChange;

// `loading`, `shown`, or `missing` if there is none or it failed.
export let pictureState = "loading";

export function startViewer(callback) {
  onChange = callback;
  stage.startStage({ onNeedDetail: loadDetail, onWheel });
  startMarks(goToSlice);
  const steps = { "slice-back": [stepSlice, -1], "slice-on": [stepSlice, 1], "finding-back": [stepFinding, -1], "finding-on": [stepFinding, 1] };
  Object.assign(steps, { "zoom-out": [stage.zoomBy, 1 / 1.5], "zoom-in": [stage.zoomBy, 1.5] });
  for (const [id, [step, by]] of Object.entries(steps)) $(id).onclick = () => step(by);
  $("zoom-fit").onclick = stage.fit;
  $("zoom-original").onclick = stage.zoomToOriginal;
  for (const id of ["red-free", "brighten", "true-aspect"]) {
    $(id).onclick = () => {
      $(id).ariaPressed = String(!isOn(id));
      applyLook();
    };
  }
  for (const kind of ["heatmap", "lesions"]) {
    $(kind).onclick = () => {
      wantedLayer = wantedLayer === kind ? "" : kind;
      showLayer();
    };
  }
  $("volume").addEventListener("wheel", (event) => onWheel(event.deltaY), { passive: true });
}

const isOn = (id) => $(id).ariaPressed === "true";

function applyLook() {
  const isRedFree = isOn("red-free") && !$("red-free").hidden;
  stage.setLook({ isRedFree, isBrightened: isOn("brighten"), isTrueAspect: isOn("true-aspect") });
}

// Resolves when the first picture is shown.
export function showPictures(one) {
  if (one !== open) {
    stage.setPicture(null); // never another case's picture
    stage.fit();
  }
  [open, slices, shown, layers] = [one, one?.slices ?? [], null, new Map()];
  setState("loading", "Loading…");
  if (!one) return previews.clear();
  $("red-free").hidden = one.modality === "oct";
  $("true-aspect").hidden = true;
  $("heatmap").hidden = !one.proposal;
  $("lesions").hidden = !Object.keys(one.model.lesions).length;
  applyLook();
  return goToSlice(one.start);
}

export const prefetch = (one) => preview(one, one.start).catch(() => {});

function setState(state, note) {
  $("picture-note").textContent = note;
  $("stage").dataset.state = pictureState = state;
  onChange();
}

const frame = (id, at) => `workspace/cases/${id}/frames/${at}`;

async function fetchPicture(path) {
  const [blob, headers] = await call(path, { withHeaders: true });
  return { ...JSON.parse(headers.get("Picture-Geometry")), bitmap: await createImageBitmap(blob) };
}

function preview({ id, version }, at) {
  const [path, key] = [`${frame(id, at)}/picture`, `${id} ${version} ${at}`];
  const request = previews.get(key) ?? fetchPicture(path);
  request.catch(() => previews.delete(key));
  previews.delete(key);
  previews.set(key, request);
  if (previews.size > KEPT_PREVIEWS) previews.delete(previews.keys().next().value);
  return request;
}

export function goToSlice(wanted) {
  index = Math.max(0, Math.min(slices.length - 1, wanted));
  $("volume").hidden = slices.length < 2;
  if (slices.length > 1) {
    const { title, confidence, reason } = slices[index];
    const words = `Slice ${index + 1} of ${slices.length}${title ? `: ${title}` : ""}${confidence ? ` (${percent(confidence)})` : ""}`;
    Object.assign($("slice-answer"), { textContent: [words, reason].filter(Boolean).join(". "), title: reason ?? "" });
    $("marks").ariaValueText = words;
    showMarks(slices, open.marks, index);
  }
  showLayer();
  return loadPicture();
}

const stepSlice = (by) => goToSlice(index + by);

function stepFinding(by) {
  const hasFindings = open.marks.some(({ colour }) => colour !== null);
  const isStop = (mark) => mark !== null && (open.marks[mark].colour !== null || !hasFindings);
  const isAhead = ({ mark }, at) => isStop(mark) && (at - index) * by > 0;
  const found = by > 0 ? slices.findIndex(isAhead) : slices.findLastIndex(isAhead);
  if (found >= 0) goToSlice(found);
}

let wheeled = 0;

// In a volume the wheel steps through the slices. Returns whether it did.
function onWheel(amount) {
  wheeled += amount;
  if (Math.abs(wheeled) >= WHEEL_STEP) {
    if (slices.length > 1) stepSlice(Math.sign(wheeled));
    wheeled = 0;
  }
  return slices.length > 1;
}

let loadingFor = null;

// One picture at a time, so that dragging through a volume asks only for those that it can show.
async function loadPicture() {
  const one = open;
  if (loadingFor === one) return;
  loadingFor = one;
  while (one === open && shown?.index !== index) {
    const [at, { version }] = [index, one];
    const [picture, error] = await preview(one, at).then((found) => [found], (cause) => [null, cause]);
    if (one !== open) return;
    if (version !== one.version) continue;
    shown = { index: at, picture };
    stage.setPicture(picture);
    const failure = error?.status === 422 ? capital(error.message) : `The picture could not be loaded. ${error?.message}`;
    setState(picture ? "shown" : "missing", picture ? "" : failure);
    $("true-aspect").hidden = (picture?.aspect ?? 1) === 1;
    if (picture?.frames > Math.max(1, slices.length)) { // of a file that no model took
      slices = Array(picture.frames).fill({ mark: null });
      goToSlice(index);
    }
  }
  loadingFor = null;
  showLayer();
  prefetchSlices(one, shown);
}

// One after another, so that a jump to a distant slice does not wait behind them.
async function prefetchSlices(one, from) {
  for (const step of PREFETCHED_SLICES) {
    if (from !== shown) return;
    if (slices[from.index + step]) await preview(one, from.index + step).catch(() => {});
  }
}

async function loadDetail() {
  const own = shown;
  if (!own || own.isDetailAsked) return;
  own.isDetailAsked = true;
  try {
    const picture = await fetchPicture(`${frame(open.id, own.index)}/picture?full=true`);
    if (own === shown) stage.setPicture(picture);
  } catch (error) {
    if (own === shown) $("picture-note").textContent = `Only a preview is shown. ${error.message}`;
  }
}

async function showLayer() {
  layerRequest.abort();
  const { signal } = (layerRequest = new AbortController());
  const kind = wantedLayer && !$(wantedLayer).hidden ? wantedLayer : "";
  for (const id of ["heatmap", "lesions"]) $(id).ariaPressed = String(id === kind);
  const note = (...parts) => $("layer-note").replaceChildren(...parts);
  stage.setLayer(null);
  if (!kind || !shown?.picture || shown.index !== index) return note();
  const [path, name] = [`${frame(open.id, index)}/${kind}`, kind === "heatmap" ? "heat map" : "lesion outlines"];
  try {
    if (!layers.has(path)) {
      note(`Drawing the ${name}…`);
      if (slices.length > 1) await pause(150); // the reader may only be passing this slice
      const content = await call(path, { signal });
      const layer = kind === "heatmap" ? { heatmap: await createImageBitmap(content) } : { lesions: content };
      if (signal.aborted) return;
      if (layers.size > KEPT_PREVIEWS) layers.clear();
      layers.set(path, layer);
    }
    const { lesions } = layers.get(path);
    stage.setLayer(layers.get(path));
    if (lesions) note(...lesions.map((one, at) => swatch(COLOURS[at % COLOURS.length], one.name)));
    else note("Coloured: where the model found its evidence");
  } catch (error) {
    if (!signal.aborted) note(`The ${name} could not be loaded. ${error.message}`);
  }
}
