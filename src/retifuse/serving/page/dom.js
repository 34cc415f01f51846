export const $ = (id) => document.getElementById(id);

// Strings become text nodes, so a file name or a label is never read as markup.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
