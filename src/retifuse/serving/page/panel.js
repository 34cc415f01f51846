// The open case in words, and the controls for its reading.
import { $, MODALITIES, badge, capital, element, fill, joined, path, percent, toneOf } from "./dom.js";

export const FINDING_KEYS = ["q", "w", "e", "t"];
let open = null;
let draft = null; // what the controls show: { model, labels, refer, note }
let recordedOn = ""; // the model of the latest reading, even if that is still being saved
let handlers;

const latest = () => open.readings.at(-1);
const scale = () => open.scales.find(({ model }) => model === draft.model);
const mainTask = () => scale().tasks[0];
const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const key = (name) => name && element("kbd", {}, name.toUpperCase());

export function startPanel(callbacks) {
  handlers = callbacks;
  $("scale").onchange = () => {
    draft = { ...blank(open.scales[$("scale").selectedIndex]), refer: draft.refer, note: draft.note };
    drawControls();
  };
  $("note").onchange = () => amend({ note: $("note").value.trim() });
  $("confirm").onclick = record;
}

// With the model's answer if it used this scale. Else without a grade, and with no further finding.
function blank({ model, tasks: [, ...further] }) {
  const labels = Object.fromEntries(further.map(({ name, choices }) => [name, choices[0].label]));
  return { model, labels: open.proposal?.model === model ? open.proposal.labels : labels, refer: false, note: "" };
}

// On a reviewed case a change is a new reading. Otherwise it waits for the grade.
function amend(change) {
  draft = { ...draft, ...change };
  if (recordedOn === draft.model) record();
  else drawControls();
}

function record() {
  recordedOn = draft.model;
  handlers.onRead(draft);
  drawControls();
}

function grade(label) {
  draft = { ...draft, labels: { ...draft.labels, [mainTask().name]: label } };
  record();
}

export function showPanel(one) {
  const isTyping = one === open && document.activeElement === $("note");
  if (one !== open) document.activeElement.closest(".choice")?.blur(); // or Space would grade this case too
  open = one;
  recordedOn = latest()?.model ?? "";
  const { model, labels, refer, note } = latest() ?? blank(one.scales[0]);
  draft = { model, labels, refer, note };
  if (!isTyping) $("note").value = note;
  $("scale").replaceChildren(...one.scales.map(({ modality, model }) => new Option(MODALITIES[modality], model)));
  $("scale-choice").hidden = one.scales.length < 2;
  drawHeading();
  drawVerdict();
  drawControls();
}

export function drawHeading(patient = open.patient) {
  open.patient = patient;
  const eye = open.eye && `${capital(open.eye)} eye`;
  const who = joined(patient.id ? `Patient ${patient.id}` : "Patient unknown", eye);
  fill($("who"), [who, open.date && " · ", element("span", {}, open.date)]);
  $("name").replaceChildren(path(open.name));
  const button = (one, at) =>
    element(
      "button",
      { name: one.id, className: toneOf(one.action), title: one.name, ariaCurrent: String(one.id === open.id), onclick: () => handlers.onChoose(one.id) },
      element("small", {}, joined(capital(one.eye) || `Picture ${at + 1}`, one.modality === "oct" && MODALITIES.oct), " ", element("span", {}, one.date)),
      element("b", {}, one.is_reviewed && "✓ ", one.title),
    );
  fill($("siblings"), patient.cases.length > 1 ? patient.cases.map(button) : []);
  $("siblings").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function drawVerdict() {
  const [{ model, patient }, reading] = [open, latest()];
  const source = reading ? `✓ Read by ${reading.reader}` : open.proposal && `The model's answer${model.is_uncertain ? ", uncertain" : ""}`;
  $("verdict").className = toneOf(open.action);
  $("verdict").replaceChildren(element("b", { id: "answer" }, open.title), badge(open.action), element("small", {}, source || "The model gave no grade"));
  const lesions = Object.entries(model.lesions).map(([name, n]) => element("li", {}, name, element("b", {}, String(n))));
  fill($("notes"), [
    reading && element("p", { className: "soft" }, `The model: ${model.title} `, badge(model.action)),
    ...model.notes.map((text) => element("p", { className: reading ? "soft" : "flag" }, text)),
    patient.reason && element("p", { className: "soft" }, `This patient cannot be cleared: ${patient.reason}.`),
    lesions.length && element("ul", { id: "lesion-counts", ariaLabel: "Lesions found by the model" }, ...lesions),
  ]);
  const entry = ({ title, reader, time, refer }) => element("li", {}, `${when(time)}, ${reader}: ${title}${refer ? ", referred" : ""}`);
  $("history").replaceChildren(...open.readings.map(entry).reverse());
  $("origin").textContent = `Received ${when(open.received)}.${model.name && ` Model ${model.name}.`}`;
}

export function drawControls() {
  if (!open) return;
  // What may be recorded: `any` reading, only `ungradable`, or `none`.
  const [access, [main, ...further]] = [handlers.access(), scale().tasks];
  const isOwnScale = open.proposal?.model === draft.model;
  const probability = (task, label) => (isOwnScale ? open.model.probabilities[task.name][label] : undefined);
  const recorded = latest()?.model === draft.model && latest().labels[main.name];
  $("scale").value = draft.model;

  fill($("grades"), main.choices.map(({ label, title, action }, at) => {
    const isUngradable = at === main.choices.length - 1;
    const button = choice(isUngradable ? "u" : at < 10 && String(at), title, probability(main, label), label === recorded);
    button.classList.add(toneOf(action));
    button.classList.toggle("proposed", isOwnScale && label === open.proposal.labels[main.name]);
    return Object.assign(button, { disabled: access !== "any" && !(isUngradable && access === "ungradable"), onclick: () => grade(label) });
  }));

  const relabel = (task, label) => amend({ labels: { ...draft.labels, [task.name]: label } });
  const toggle = (shortcut, title, value, isOn, onclick, disabled = access !== "any") =>
    Object.assign(choice(shortcut, title, value, isOn), { className: "choice refer", disabled, onclick });
  const controls = further.map((task, at) => {
    if (!task.is_binary) {
      const options = task.choices.map(({ label, title }) => new Option(title, label, false, label === draft.labels[task.name]));
      const onchange = ({ target }) => relabel(task, target.value);
      return element("label", {}, task.title, element("select", { name: task.name, disabled: access !== "any", onchange }, ...options));
    }
    const [absent, present] = task.choices.map(({ label }) => label);
    const isOn = draft.labels[task.name] === present;
    return toggle(FINDING_KEYS[at], task.title, probability(task, present), isOn, () => relabel(task, isOn ? absent : present));
  });
  controls.push(toggle("r", "Refer anyway", undefined, draft.refer, () => amend({ refer: !draft.refer }), access === "none"));
  fill($("findings"), controls);

  // Confirming never replaces a reading, and says so if it would not do what the model advises.
  const isUnchanged = isOwnScale && !draft.refer && JSON.stringify(draft.labels) === JSON.stringify(open.proposal.labels);
  const outcome = isUnchanged && !latest() && open.proposal.action !== open.action && badge(open.proposal.action);
  fill($("confirm"), [latest() ? "Reviewed" : isUnchanged || !isOwnScale ? "Confirm" : "Confirm with changes", outcome, key("c")]);
  $("confirm").disabled = access !== "any" || !isOwnScale || Boolean(recordedOn);
  $("next").className = latest() ? "primary" : "";
  $("undo").disabled = !recordedOn || access === "none";
  $("note").disabled = access === "none";
}

function choice(shortcut, title, value, isOn) {
  const button = element(
    "button",
    { name: title, className: "choice", ariaPressed: String(isOn) },
    key(shortcut),
    element("span", {}, title),
    value !== undefined && element("small", { title: "The model's probability" }, percent(value)),
  );
  if (shortcut) button.dataset.key = shortcut;
  button.style.setProperty("--share", `${100 * (value ?? 0)}%`);
  return button;
}
