// Building elements, and the words that several parts of the page share.
export const $ = (id) => document.getElementById(id);

export const ACTIONS = { refer: "Refer", review: "Review", retake: "Retake", clear: "Clear", none: "No action" };
export const MODALITIES = { fundus: "Fundus", oct: "OCT" };
export const COLOURS = ["#00e5ff", "#ffe14d", "#c58bff", "#4dff6a", "#ff6fb5", "#ffffff", "#ff8a3d", "#6f9bff"];

// Strings become text nodes, so a file name or a label is never read as markup.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

// A button that is replaced while it is pressed would lose its click.
let pressed = null;
let postponed = null;
addEventListener("pointerdown", ({ target, button }) => (pressed = button ? null : target.closest("button")));
for (const kind of ["click", "pointerup", "pointercancel"]) {
  const release = () => {
    const work = postponed;
    pressed = postponed = null;
    work?.();
  };
  addEventListener(kind, kind === "pointerup" ? () => setTimeout(release, 50) : release);
}

// Replaces the children. If one had the focus, its successor of the same `name` gets it.
export function fill(parent, children) {
  if (parent.contains(pressed)) {
    postponed = () => fill(parent, children);
    return;
  }
  const focused = parent.contains(document.activeElement) && document.activeElement.name;
  parent.replaceChildren(...children.filter(Boolean));
  if (focused) parent.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

export const toneOf = (action) => action ?? "none";
export const badge = (action) => element("span", { className: `badge ${toneOf(action)}` }, ACTIONS[toneOf(action)]);
export const capital = (text) => text.replace(/^./, (first) => first.toUpperCase());
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

export function percent(value) {
  return `${value > 0.99 ? "> 99" : value < 0.01 ? "< 1" : Math.round(100 * value)} %`;
}

export function swatch(colour, text) {
  const square = element("i", {});
  square.style.background = colour;
  return element("span", { className: "swatch" }, square, text);
}

// The file's own name is shown whole. Its folders get the room that is left, and lose their start.
export function path(name) {
  const cut = name.lastIndexOf("/") + 1;
  const folders = element("span", {}, element("bdi", {}, name.slice(0, cut)));
  return element("span", { className: "path", title: name }, folders, element("bdi", {}, name.slice(cut)));
}

// Resolves to whether the dialog was closed with its `yes` button.
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

// Sizes a canvas to the screen's pixels, which also clears it. Drawing is in CSS pixels.
export function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
