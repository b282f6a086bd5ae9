// Making elements. Whatever a user wrote becomes a text node, and never markup.

export const $ = (id) => document.getElementById(id);

const COLOURS = [
  "#4c78e0", "#f08a24", "#2ba56d", "#e2504c", "#9a6fd6",
  "#19a7bd", "#d9609f", "#a8a022", "#a6714e", "#7b8aa3",
];

export const colourOf = (trial) => COLOURS[trial % COLOURS.length];

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS($("curves").namespaceURI, tag), attributes, children);

const shown = new WeakMap();

// Redraws only when `facts` change, so that focus, selected text and a click under way survive.
export function show(element, facts, draw) {
  const key = JSON.stringify(facts);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  element.replaceChildren(...[draw()].flat(2).filter((child) => child != null && child !== false));
}

// Makes `parent` hold one child for each key, in order, and moves only those that are out of place.
export function arrange(parent, keys, make) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = keys.map((key) => old.get(String(key)) ?? make(key));
  const kept = new Set(children);
  for (const child of old.values()) if (!kept.has(child)) child.remove();
  children.forEach((child, index) => {
    child.dataset.key = keys[index];
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  return children;
}

export const badge = (status) => html("span", { class: `status ${status}` }, status);

export const swatch = (trial) =>
  html("span", { class: "swatch", style: { background: colourOf(trial) } });

export const bar = (fraction) =>
  html("div", { class: "bar" }, html("div", { style: { width: `${100 * fraction}%` } }));

// The attributes of an element that shows `words(event)` beside the pointer.
export const tipped = (words) => ({
  onpointermove(event) {
    const tip = $("tip");
    tip.textContent = words(event);
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  },
});

addEventListener("pointermove", () => ($("tip").hidden = true), { capture: true });

let toastTimer;

export function toast(words) {
  $("toast").textContent = words;
  $("toast").hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 3000 + 40 * words.length);
}
