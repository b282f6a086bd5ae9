// The list of the store's searches.

import { abridged, percent, score } from "../format.js";
import { linkTo } from "../state/address.js";
import { SEARCHES_A_PAGE, refresh } from "../state/polling.js";
import { update } from "../state/store.js";
import { h } from "../vendor/preact.mjs";
import { badge, bar, checkbox, note, pager } from "./parts.js";

const MOST_LETTERS = 23;

export function searches({ searches, address, live }) {
  const { items = [], offset, total } = searches ?? {};
  const names = abridged(
    items.map(({ name }) => name),
    MOST_LETTERS,
  );
  const change = (changes) => {
    update(changes);
    refresh();
  };
  return h(
    "nav",
    { "aria-label": "Searches" },
    h(
      "header",
      {},
      h("img", { src: "dashboard/icon.svg", alt: "", width: 22, height: 22 }),
      h("b", {}, "Cerebro"),
      checkbox("Live", live, (live) => change({ live })),
    ),
    h(
      "ul",
      {},
      items.map((search) => entry(search, names.get(search.name), search.name === address.search)),
    ),
    total > items.length &&
      pager({ offset, size: SEARCHES_A_PAGE, total }, ["Newer", "Older"], (offset) =>
        change({ offset }),
      ),
  );
}

function entry({ name, status, metric, best_score, progress }, brief, isOpen) {
  const underWay = ["running", "paused"].includes(status);
  const result = best_score != null && `${metric.replace(/^val_/, "")} ${score(best_score)}`;
  return h(
    "li",
    { key: name },
    h(
      "a",
      { href: linkTo(name), title: name, "aria-current": isOpen ? "page" : null },
      h("b", { "aria-hidden": brief !== name }, brief),
      brief !== name && h("span", { class: "unread" }, name),
      note(badge(status), h("span", {}, underWay ? percent(progress.fraction) : result)),
      underWay && bar(progress.fraction),
    ),
  );
}
