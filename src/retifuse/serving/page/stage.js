// Drawing a picture and its layer, with zoom and pan by wheel, drag and pinch.
import { $, COLOURS, freshContext } from "./dom.js";

const MAX_SCREEN_PIXELS = 8; // for one pixel of the file
const stage = $("stage");
const view = { zoom: 1, x: 0.5, y: 0.5 }; // 1 fits; x and y, as shares of the picture, are at the centre
let picture = null; // { bitmap, width, height, aspect }
let layer = null; // { heatmap } or { lesions }
let look = { isRedFree: false, isBrightened: false, isTrueAspect: true };
let handlers = {};

export function startStage(callbacks) {
  handlers = callbacks;
  new ResizeObserver(draw).observe(stage);
}

export function setPicture(next) {
  picture = next;
  draw();
}

export function setLayer(next) {
  if (next === layer) return;
  layer = next;
  draw();
}

export function setLook(next) {
  look = next;
  draw();
}

export function fit() {
  Object.assign(view, { zoom: 1, x: 0.5, y: 0.5 });
  draw();
}

// The picture's size on the stage at a zoom of 1.
function fitted() {
  const shape = (picture.height * (look.isTrueAspect ? picture.aspect : 1)) / picture.width;
  const width = Math.min(stage.clientWidth, stage.clientHeight / shape);
  return [width, width * shape];
}

// The zoom at which no pixel of the file is smaller than one of the screen.
function originalZoom() {
  const [width, height] = fitted();
  return Math.max(picture.width / width, picture.height / height) / devicePixelRatio;
}

export const zoomToOriginal = () => picture && zoomBy(originalZoom() / view.zoom);

// The point at (dx, dy) from the stage's centre stays where it is.
export function zoomBy(factor, dx = 0, dy = 0) {
  if (!picture) return;
  const [[width, height], original] = [fitted(), originalZoom()];
  const zoom = clamp(view.zoom * factor, Math.min(1, original), Math.max(4, MAX_SCREEN_PIXELS * original));
  view.x += (dx / width) * (1 / view.zoom - 1 / zoom);
  view.y += (dy / height) * (1 / view.zoom - 1 / zoom);
  view.zoom = zoom;
  draw();
}

function panBy(dx, dy) {
  if (!picture) return;
  const [width, height] = fitted();
  view.x -= dx / (width * view.zoom);
  view.y -= dy / (height * view.zoom);
  draw();
}

const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

// What lifts the bright end of the picture to near white. The green channel alone is always dark.
function gain() {
  picture.brightest ??= [0, 1].map((channel) => {
    const context = new OffscreenCanvas(64, 64).getContext("2d");
    context.drawImage(picture.bitmap, 0, 0, 64, 64);
    const levels = context.getImageData(0, 0, 64, 64).data.filter((_, at) => at % 4 === channel);
    return levels.sort()[Math.floor(0.99 * levels.length)];
  });
  const level = look.isRedFree ? picture.brightest[1] : Math.max(...picture.brightest);
  return clamp((look.isBrightened ? 245 : 190) / level, 1, 6).toFixed(2);
}

function draw() {
  const [below, above] = [freshContext($("picture")), freshContext($("layer"))];
  $("zoom").value = "";
  if (!picture || !stage.clientWidth) return;
  const [width, height] = fitted().map((side) => side * view.zoom);
  const [marginX, marginY] = [stage.clientWidth / width, stage.clientHeight / height].map((share) => Math.min(0.5, share / 2));
  view.x = clamp(view.x, marginX, 1 - marginX);
  view.y = clamp(view.y, marginY, 1 - marginY);
  const onPixel = (value) => Math.round(value * devicePixelRatio) / devicePixelRatio;
  const [left, top] = [stage.clientWidth / 2 - view.x * width, stage.clientHeight / 2 - view.y * height].map(onPixel);
  const filters = [look.isRedFree && "url(#green-channel)", (look.isRedFree || look.isBrightened) && `brightness(${gain()})`];
  $("picture").style.filter = filters.filter(Boolean).join(" ");
  below.imageSmoothingQuality = "high";
  below.drawImage(picture.bitmap, left, top, width, height);
  if (layer?.heatmap) above.drawImage(layer.heatmap, left, top, width, height);
  layer?.lesions?.forEach(({ polygons }, at) => {
    above.beginPath();
    for (const points of polygons) {
      points.forEach(([x, y], step) => above[step ? "lineTo" : "moveTo"](left + x * width, top + y * height));
      above.closePath();
    }
    Object.assign(above, { strokeStyle: COLOURS[at % COLOURS.length], lineWidth: 1.25, lineJoin: "round" }).stroke();
  });
  const isPreview = picture.bitmap.width < picture.width;
  const lacksDetail = isPreview && width * devicePixelRatio > picture.bitmap.width;
  $("zoom").value = `${Math.round((100 * view.zoom) / originalZoom())} %${lacksDetail ? ", loading detail…" : ""}`;
  if (lacksDetail) handlers.onNeedDetail();
}

function fromCentre({ clientX, clientY }) {
  const box = stage.getBoundingClientRect();
  return [clientX - box.left - box.width / 2, clientY - box.top - box.height / 2];
}

const pointers = new Map();

stage.onpointerdown = (event) => {
  if (event.button) return;
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, fromCentre(event));
};
stage.onpointerup = stage.onpointercancel = (event) => pointers.delete(event.pointerId);
stage.onpointermove = (event) => {
  if (!pointers.has(event.pointerId)) return;
  const [before, now] = [pointers.get(event.pointerId), fromCentre(event)];
  const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
  pointers.set(event.pointerId, now);
  panBy((now[0] - before[0]) / pointers.size, (now[1] - before[1]) / pointers.size);
  if (!other) return;
  const span = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
  zoomBy(span(now) / span(before), (now[0] + other[0]) / 2, (now[1] + other[1]) / 2);
};
stage.ondblclick = (event) => {
  if (view.zoom !== 1) fit();
  else if (picture) zoomBy(Math.max(2.5, originalZoom()), ...fromCentre(event));
};
stage.addEventListener("wheel", (event) => {
  event.preventDefault();
  const amount = clamp(event.deltaY * (event.deltaMode ? 40 : 1), -120, 120);
  if (event.ctrlKey || !handlers.onWheel(amount)) zoomBy(2 ** (-amount / 300), ...fromCentre(event));
}, { passive: false });
