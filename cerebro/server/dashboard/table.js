// The table of trials.

import { trialButtons } from "./actions.js";
import { $, arrange, badge, html, show, swatch } from "./dom.js";
import { count, describe, score, short, standing } from "./format.js";

const STEP = 100;

const freshView = () => ({ column: "score", descending: null, rows: STEP });
let view = freshView();

export function resetTable() {
  view = freshView();
  $("filter").value = "";
  $("trials").tBodies[0].replaceChildren();
}

export const showMoreRows = () => (view.rows += 4 * STEP);

function columnsOf({ search, trials }) {
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.params)))];
  const varies = (name) =>
    trials.length === 1 ||
    trials.some((trial) => JSON.stringify(trial.params[name]) !== JSON.stringify(trials[0].params[name]));
  return [
    { key: "id", title: "Trial", value: (t) => t.id, cell: (t) => [swatch(t.id), String(t.id), origin(t)] },
    { key: "status", title: "Status", value: standing, cell: (t) => badge(standing(t)) },
    { key: "epochs", title: "Epochs", value: (t) => t.epochs, cell: (t) => `${t.epochs} / ${t.target_epochs}` },
    { key: "score", title: search.metric ?? "Score", value: (t) => t.score, cell: (t) => score(t.score) },
    ...(trials.some((t) => t.fold_scores) ? [FOLDS] : []),
    ...names.filter(varies).map((name) => ({
      key: `params.${name}`,
      title: name,
      value: (t) => t.params[name],
      cell: (t) => short(t.params[name]),
    })),
  ];
}

const range = (scores) => [Math.min(...scores), Math.max(...scores)];

const FOLDS = {
  key: "folds",
  title: "Folds",
  value: (t) => t.fold_scores && range(t.fold_scores)[1] - range(t.fold_scores)[0],
  cell: (t) => t.fold_scores && range(t.fold_scores).map((each) => score(each)).join(" to "),
};

const origin = (trial) => trial.parent != null && html("span", { class: "note" }, ` from ${trial.parent}`);

function compare(one, other, sign) {
  if (one == null || other == null) return (one == null) - (other == null);
  if (typeof one === "number" && typeof other === "number") return sign * (one - other);
  return sign * short(one).localeCompare(short(other), "en", { numeric: true });
}

const isDescending = (page) => view.descending ?? page.search.mode === "max";

// The trials that pass the filter, in the table's order.
export function listed(page) {
  const words = $("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const passes = (trial) =>
    words.every((word) =>
      /^\d+$/.test(word)
        ? Number(word) === trial.id
        : `${standing(trial)} ${describe(trial.params)}`.toLowerCase().includes(word),
    );
  const columns = columnsOf(page);
  const { value } = columns.find(({ key }) => key === view.column) ?? columns[0];
  const sign = isDescending(page) ? -1 : 1;
  return page.trials.filter(passes).sort((a, b) => compare(value(a), value(b), sign));
}

export function drawTable(page) {
  const columns = columnsOf(page);
  const keys = columns.map(({ key }) => key);
  const body = $("trials").tBodies[0];
  const descending = isDescending(page);

  function sortBy(key) {
    view.descending = key === view.column ? !descending : key === "score" ? null : false;
    view.column = key;
    page.draw();
  }

  show($("trials").tHead.rows[0], [page.search.metric, keys, view.column, descending], () => [
    columns.map(({ key, title }) =>
      html(
        "th",
        { "aria-sort": key === view.column && (descending ? "descending" : "ascending") },
        html("button", { title, onclick: () => sortBy(key) }, title),
      ),
    ),
    html("th", { "aria-label": "Actions" }),
  ]);

  const all = listed(page);
  let ids = all.slice(0, view.rows).map((trial) => trial.id);
  if (body.matches(":hover") && matchMedia("(hover: hover)").matches) {
    // Rows keep their places under the pointer, so that a click stops the trial that was meant.
    const placed = [...body.rows].map((row) => Number(row.dataset.key));
    ids = [...new Set([...placed, ...ids])].filter((id) => id < page.trials.length);
  }
  const rows = arrange(body, ids, (id) =>
    html("tr", {
      tabindex: 0,
      onclick: () => page.select(id),
      onkeydown: (event) => event.key === "Enter" && page.select(id),
    }),
  );
  rows.forEach((row, index) => {
    const trial = page.trials[ids[index]];
    row.classList.toggle("selected", trial.id === page.selected);
    const cells = arrange(row, [...keys, "actions"], () => html("td"));
    columns.forEach(({ value, cell }, n) =>
      show(cells[n], [value(trial), trial.target_epochs], () => cell(trial)),
    );
    show(cells.at(-1), [trial.status, trial.held], () =>
      html("div", { class: "actions" }, trialButtons(page, trial)),
    );
  });
  const whole = ids.length >= page.trials.length;
  $("trials-note").textContent = whole ? "" : `${count(ids.length)} of ${count(page.trials.length)}`;
  $("more").hidden = ids.length >= all.length;
}
