// The keyboard. A key does what its button does, so it is off when its button is.
import { $, element } from "./dom.js";
import { FINDING_KEYS } from "./panel.js";

const click = (id) => () => $(id).closest("[hidden]") || $(id).click();
const choose = (key) => () => $("case").hidden || document.querySelector(`[data-key="${key}"]`)?.click();
const each = (keys) => Object.fromEntries([...keys].map((key) => [key, choose(key)]));

export function startKeys({ stepInList, otherPicture, goToSlice }) {
  const groups = [
    ["0 to 9, U", "Record this grade, or Ungradable", each("0123456789u")],
    ["C", "Confirm the model's answer", { c: click("confirm") }],
    ["Q, W, E, T", "Switch a further finding on or off", each(FINDING_KEYS)],
    ["R", "Refer for a reason of your own", each("r")],
    ["N", "Write a note; Enter ends it", { n: () => $("note").focus() }],
    ["Z", "Undo this case's latest reading", { z: click("undo") }],
    ["J, K", "The most urgent case not yet reviewed; back", { j: () => $("next").click(), k: () => $("back").click() }],
    ["O", "This patient's next picture", { o: otherPicture }],
    ["↑ ↓", "Up and down the worklist", { arrowup: () => stepInList(-1), arrowdown: () => stepInList(1) }],
    ["← →, wheel", "Through a volume's slices", { arrowleft: click("slice-back"), arrowright: click("slice-on") }],
    ["Shift ← →", "Through its findings", { "shift arrowleft": click("finding-back"), "shift arrowright": click("finding-on") }],
    ["Home, End", "Its first and last slice", { home: () => goToSlice(0), end: () => goToSlice(Infinity) }],
    ["+ −, wheel", "Zoom; in a volume, hold Ctrl with the wheel. Drag to pan", { "+": click("zoom-in"), "=": click("zoom-in"), "-": click("zoom-out") }],
    ["F, P", "Fit the picture; show its original pixels", { f: click("zoom-fit"), p: click("zoom-original") }],
    ["G, B", "Red-free view; brighten a dark picture", { g: click("red-free"), b: click("brighten") }],
    ["L, H", "Lesion outlines; heat map", { l: click("lesions"), h: click("heatmap") }],
    ["A", "True aspect or square pixels, for OCT", { a: click("true-aspect") }],
    ["/, ?", "Search; this list", { "/": () => $("search").select(), "?": click("open-keys") }],
  ];
  const commands = Object.assign({}, ...groups.map((group) => group[2]));
  $("keys").querySelector("dl").append(...groups.flatMap(([keys, text]) => [element("dt", {}, keys), element("dd", {}, text)]));
  $("open-keys").onclick = () => $("keys").showModal();

  addEventListener("keydown", (event) => {
    if (document.querySelector("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    if (event.target.matches("input")) {
      if (["enter", "escape"].includes(key)) event.target.blur();
      return;
    }
    if (event.target.matches("select") && key.length > 1) return;
    const command = (event.shiftKey && commands[`shift ${key}`]) || commands[key];
    // A list box would take any letter as a choice.
    if (command || (event.target.matches("select") && key !== " ")) event.preventDefault();
    if (!event.repeat || /^arrow|^[-+=]$/.test(key)) command?.();
  });
}
