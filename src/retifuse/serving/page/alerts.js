// Messages in a bar under the header, where nothing scrolls them away. There is one for each topic.
import { $, element } from "./dom.js";

const shown = new Map();

export function warn(topic, text, ...buttons) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  withdraw(topic);
  shown.set(topic, element("p", {}, element("span", {}, text), ...buttons));
  $("alerts").append(shown.get(topic));
}

export function withdraw(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

export const dismissal = (topic) => element("button", { onclick: () => withdraw(topic) }, "Dismiss");
export const report = (topic, text) => warn(topic, text, dismissal(topic));
