// A volume's slices as a strip, with a mark for each finding. It is also the slider.
import { $, COLOURS, freshContext, swatch } from "./dom.js";

const MIN_WIDTH = 3; // of a mark, so that one slice in 512 is seen and can be hit
const strip = $("marks");
let slices = [];
let kinds = []; // of mark, the least urgent first
let current = 0;

const GREYS = ["#8d97a5", "#566070"];
const colour = (mark) => (kinds[mark].colour === null ? GREYS[mark % 2] : COLOURS[kinds[mark].colour % COLOURS.length]);

export function startMarks(onChoose) {
  strip.onpointerdown = (event) => {
    strip.setPointerCapture(event.pointerId);
    onChoose(sliceAt(event.offsetX));
  };
  strip.onpointermove = (event) => strip.hasPointerCapture(event.pointerId) && onChoose(sliceAt(event.offsetX));
  new ResizeObserver(draw).observe(strip);
}

export function showMarks(allSlices, allKinds, index) {
  [slices, kinds, current] = [allSlices, allKinds, index];
  $("mark-legend").replaceChildren(...kinds.map(({ title }, mark) => swatch(colour(mark), title)).reverse());
  Object.assign(strip, { ariaValueMax: String(slices.length), ariaValueNow: String(index + 1) });
  draw();
}

function span(index) {
  const step = strip.clientWidth / slices.length;
  const width = Math.max(MIN_WIDTH, step > 6 ? step - 1 : step);
  return [(index + 0.5) * step - width / 2, width];
}

// The more urgent are drawn later, on top.
const marked = () => [...slices.keys()].filter((at) => slices[at].mark !== null).sort((a, b) => slices[a].mark - slices[b].mark);

// The slice whose mark shows at x, or else the one that lies there.
function sliceAt(x) {
  const exact = Math.min(slices.length - 1, Math.max(0, Math.floor((x / strip.clientWidth) * slices.length)));
  const covering = marked().filter((at) => span(at)[0] <= x && x <= span(at)[0] + span(at)[1]);
  const onTop = covering.filter((at) => slices[at].mark === slices[covering.at(-1)].mark);
  return onTop.sort((a, b) => Math.abs(a - exact) - Math.abs(b - exact))[0] ?? exact;
}

function draw() {
  const [context, height] = [freshContext(strip), strip.clientHeight];
  if (!slices.length) return;
  for (const at of marked()) {
    const [left, width] = span(at);
    context.fillStyle = colour(slices[at].mark);
    context.fillRect(left, height / 4, width, height / 2);
  }
  const [left, width] = span(current);
  Object.assign(context, { strokeStyle: "#fff", lineWidth: 2 }).strokeRect(left - 1, 1, width + 2, height - 2);
}
