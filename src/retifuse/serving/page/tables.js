// The two downloads.
function cell(value) {
  let text = String(value ?? "");
  if (typeof value === "string" && /^[=+\-@\t\r]/.test(text)) text = `'${text}`; // no formula
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function download(name, rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
  const text = lines.map((line) => line.map(cell).join(",") + "\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function downloadResults(cases) {
  const rows = cases.flatMap(({ slices, answer, reading }) => [
    ...slices.filter((row) => row !== answer),
    { ...answer, reading },
  ]);
  download("results.csv", rows);
}

// Only what a reader has seen is a label. Each modality gets its own table, and so do volumes,
// which can be evaluated but not trained on.
export function downloadLabels(cases) {
  const kindOf = ({ answer }) => (answer.frame ? "volumes" : (answer.modality ?? "images"));
  const tables = Map.groupBy(cases.filter((one) => one.reading), kindOf);
  for (const [kind, own] of tables) {
    const rows = own.map(({ name, reading, answer }) => ({
      image: /^[=+\-@]/.test(name) ? `./${name}` : name,
      label: reading,
      patient: answer.patient,
      eye: answer.eye,
      model_answer: answer.label,
    }));
    download(tables.size > 1 ? `reviewed-${kind}.csv` : "reviewed.csv", rows);
  }
}
