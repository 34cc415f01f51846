// The files behind a drop or a choice, each with its path.
const CLUTTER = /(^|\/)(\.|~\$|__MACOSX|(thumbs\.db|desktop\.ini|dicomdir)$)|\.(csv|tsv|txt|xlsx?|json|xml|pdf|md|html?)$/i;

export function chosen(files) {
  return [...files].map((file) => ({ file, name: file.webkitRelativePath || file.name }));
}

export async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry());
  if (entries.includes(null)) return chosen(transfer.files);
  return (await Promise.all(entries.map(walk))).flat();
}

async function walk(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ file, name: entry.fullPath.slice(1) }];
  }
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return found.flat();
    found.push(...(await Promise.all(some.map(walk))));
  }
}

// Within a folder, hidden files, tables and notes are passed over.
export const isWanted = ({ name }) => !(name.includes("/") && CLUTTER.test(name));
