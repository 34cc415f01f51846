// The open case.
import { modelOf, title, tone } from "./cases.js";
import { $, element } from "./dom.js";
import { call } from "./server.js";

const STATUS = { ok: "Confident", uncertain: "Uncertain: please look", rejected: "", error: "" };
let current = null;
let requests = new Map(); // of the open case alone, so that memory stays small

export function showCase(one) {
  if (one !== current) requests = new Map();
  current = one;
  const { answer, slices } = one;
  $("empty").hidden = true;
  $("case").hidden = false;
  $("name").textContent = one.name;
  const who = [answer.patient && `Patient ${answer.patient}`, answer.eye && `${answer.eye} eye`];
  $("who").textContent = who.filter(Boolean).join(", ");
  const referral = { refer: "Refer", review: "Review", retake: "Retake", clear: "Clear" }[answer.action];
  $("answer").className = tone(answer);
  $("answer").replaceChildren(
    element("b", {}, title(answer)),
    element("small", {}, [referral, STATUS[answer.status]].filter(Boolean).join(". ")),
  );
  $("reason").hidden = !answer.reason;
  $("reason").textContent = answer.reason.replace(/^./, (first) => first.toUpperCase()) + ".";

  $("volume").hidden = slices.length === 1;
  $("volume").style.setProperty("--slices", slices.length);
  $("marks").replaceChildren(...slices.map((row) => element("span", { className: tone(row) })));
  $("slice").max = slices.length - 1;
  const surety = slices.map((row) => (row.label === answer.label ? row.confidence : -1));
  $("slice").value = surety.indexOf(Math.max(...surety));

  const classes = answer.status === "error" ? [] : (modelOf(answer)?.classes ?? []);
  const choices = [...classes, "UNGRADABLE"].map((name) => new Option(name, name));
  $("review").hidden = !classes.length;
  $("confirm").disabled = !answer.label;
  $("correction").replaceChildren(new Option("(no reading)", ""), ...choices);
  $("correction").value = one.reading;
  showSlice();
}

function showSlice() {
  const row = current.slices[$("slice").valueAsNumber];
  const place = `Slice ${$("slice").valueAsNumber + 1} of ${current.slices.length}`;
  const words = `${place}: ${title(row)}${row.reason && ` (${row.reason})`}`;
  $("slice-answer").textContent = words;
  $("slice").setAttribute("aria-valuetext", words);
  $("heat-switch").hidden = !row.label;
  $("chances").replaceChildren(
    ...(row.label ? modelOf(row).classes : []).map((name) => chance(name, row[`p_${name}`])),
  );
  if (row.label && current.slices.length > 1) $("chances").createCaption().append("In this slice");
  showPicture(row);
}

function chance(name, value) {
  const percent = value > 0.99 ? "> 99" : value < 0.01 ? "< 1" : Math.round(100 * value);
  const cells = [element("progress", { value, ariaHidden: true }), `${percent} %`];
  return element("tr", {}, element("th", {}, name), ...cells.map((one) => element("td", {}, one)));
}

let latest = 0;

async function showPicture(row) {
  const [turn, { file }, own] = [++latest, current, requests];
  const fetchOnce = (path) => own.get(path) ?? own.set(path, call(path, "file", file, "image")).get(path);
  const show = (source, note) => {
    if (turn !== latest) return;
    $("picture").hidden = !source;
    if (source) $("picture").src = source;
    $("picture-note").textContent = note;
  };
  if (!own.size) show(null, row.status === "error" ? "" : "Loading…"); // never another case's picture
  if (row.status === "error") return;
  try {
    const frame = row.frame ?? 1;
    const picture = (await fetchOnce("v1/pictures"))[frame - 1];
    const wantsHeat = $("heat").checked && row.label;
    show(picture, wantsHeat ? "Drawing the heat map…" : "");
    await new Promise((resume) => setTimeout(resume, 150)); // while the slider moves, ask for none
    if (!wantsHeat || turn !== latest) return;
    const overlay = await fetchOnce(`v1/heatmap?${new URLSearchParams({ frame, label: row.label })}`);
    show(overlay, `Coloured: where the model found its evidence for ${row.label}.`);
  } catch (error) {
    own.clear();
    show(null, `The picture could not be loaded: ${error.message}`);
  }
}

$("slice").addEventListener("input", showSlice);
$("heat").addEventListener("change", showSlice);
