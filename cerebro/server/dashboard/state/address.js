// What the user has chosen to see. It lives in the URL's fragment, so it can be reloaded and
// shared.

import { offerToken } from "./api.js";
import { store, update } from "./store.js";

const fragment = () => new URLSearchParams(location.hash.slice(1));

export const linkTo = (search) => `#${new URLSearchParams({ search })}`;

// Changes some keys of the fragment, and drops those that are given nothing. With
// `undoable`, the browser's Back returns to what was shown before.
export function go(changes, { undoable = false } = {}) {
  const keys = fragment();
  for (const [key, value] of Object.entries(changes)) {
    if (value) keys.set(key, value);
    else keys.delete(key);
  }
  const url = `#${String(keys).replaceAll("%2C", ",")}`;
  history[undoable ? "pushState" : "replaceState"](null, "", url);
  update({ address: addressIn(keys) });
}

function addressIn(keys) {
  const oneOf = (key, ...options) => options.find((option) => option === keys.get(key));
  return {
    search: keys.get("search"),
    metric: keys.get("metric"),
    mode: oneOf("mode", "min", "max"),
    filter: keys.get("filter") ?? "",
    sort: keys.get("sort"),
    order: oneOf("order", "ascending", "descending"),
    page: Math.max(1, parseInt(keys.get("page")) || 1),
    selected: [...new Set(keys.get("trials")?.match(/\d+/g)?.map(Number))],
    curve: keys.get("curve"),
    log: keys.has("log"),
    span: keys.get("span") ?? "",
  };
}

export function followAddress() {
  function read() {
    if (fragment().has("token")) offerToken(fragment().get("token"));
    go({ token: null });
  }
  addEventListener("hashchange", read);
  read();
}

// A comparison took several clicks to make, so Back returns to it.
export const select = (ids) =>
  go({ trials: ids.join(",") }, { undoable: store.address.selected.length > 1 });

export function open(id) {
  select([id]);
  document.getElementById("selection")?.scrollIntoView({ block: "nearest" });
}

export function toggle(id) {
  const { selected } = store.address;
  const ids = selected.includes(id) ? selected.filter((other) => other !== id) : [...selected, id];
  go({ trials: ids.join(",") });
}

// What a click on a trial does: it opens the trial, or joins a comparison that is under way.
export const pick = (id) => (store.address.selected.length > 1 ? toggle(id) : open(id));
