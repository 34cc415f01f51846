// A case is one photograph, one B-scan or one volume, with the reader's label once there is one.
export const models = [];

export function casesOf(upload, rows) {
  const cases = [];
  const slices = [];
  const add = (answer, own) => cases.push({ ...upload, answer, slices: own, reading: "" });
  for (const { role, ...row } of rows) {
    if (role === "slice") slices.push(row);
    else add(row, row.frame === "all" ? slices.splice(0) : [row]);
  }
  return cases;
}

export const modelOf = (row) =>
  models.length === 1 ? models[0] : models.find((model) => model.modality === row.modality);

function severity(row) {
  const model = modelOf(row);
  return row.label ? model.severities[model.classes.indexOf(row.label)] : 0;
}

const ACTION_TONES = { refer: "urgent", review: "doubt", retake: "doubt" };

export function tone(row) {
  if (row.action === "clear") return severity(row) ? "finding" : "fine";
  return ACTION_TONES[row.action] ?? (row.status === "ok" ? "finding" : "doubt");
}

const TONES = ["urgent", "doubt", "finding", "fine"];

export const byUrgency = ({ answer: one }, { answer: other }) =>
  TONES.indexOf(tone(one)) - TONES.indexOf(tone(other)) ||
  severity(other) - severity(one) ||
  Boolean(other.label) - Boolean(one.label);

export const title = (row) => row.label ?? (row.status === "error" ? "Unreadable" : "Not graded");
