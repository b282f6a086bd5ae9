// The table of trials, with its filter.

import { count, counted, nameLines, score, short, spread, stepsOf, timeLeft } from "../format.js";
import { go, pick, toggle } from "../state/address.js";
import { EPOCHS, ID, RECENT_LOSS, STATUS, STEPS, TIME_LEFT, standing } from "../state/fields.js";
import { ROWS, sortAgain } from "../state/rows.js";
import { trialButtons } from "../steering/buttons.js";
import { h } from "../vendor/preact.mjs";
import { badge, bar, card, note, pager, scroller, swatch } from "./parts.js";

export function table(page, { ids, offset, inOrder }) {
  const total = page.listed.length;
  const columns = columnsOf(page);
  const filtered =
    total < page.trials.length ? `${count(total)} of ${counted(page.trials.length, "trial")}` : "";
  return card(
    "trials",
    "Trials",
    [
      h("span", { class: "note" }, filtered),
      h("button", { class: inOrder ? "small unseen" : "small", onClick: sortAgain }, "Sort again"),
      filterBox(page),
    ],
    h("p", { id: "filter-problem", role: "status" }, page.problem),
    scroller(
      "The table of trials",
      h(
        "table",
        { class: page.search.progress.fraction < 1 ? "under-way" : "" },
        h(
          "thead",
          {},
          h(
            "tr",
            {},
            [ID, ...columns.keys()].map((field) => heading(page, field)),
            h("th", {}, h("span", { class: "unread" }, "Actions")),
          ),
        ),
        h(
          "tbody",
          {},
          ids.map((id) => row(page, page.trials[id], columns)),
        ),
      ),
    ),
    !ids.length && h("p", { class: "note" }, "No trial passes the filter."),
    total > ROWS &&
      pager({ offset, size: ROWS, total }, ["Previous", "Next"], (to) =>
        go({ page: to && to / ROWS + 1 }),
      ),
  );
}

const filterBox = (page) =>
  h(
    "label",
    { class: "filter" },
    "Filter",
    h("input", {
      type: "search",
      value: page.address.filter,
      placeholder: "lr>0.01 width=8,16 running",
      autocapitalize: "none",
      spellcheck: false,
      "aria-describedby": "filter-problem",
      "aria-invalid": Boolean(page.problem),
      onInput: (event) => go({ filter: event.target.value, page: null }),
    }),
  );

// A Map from each field after the id to what its cell shows of a trial.
function columnsOf({ fields, metric, sort }) {
  const live = (kind, text) => h("span", { class: `live ${kind}` }, text);
  const metrics = fields.metrics.filter((each) => each === metric || each === sort);
  const running = (kind, cell) => (trial) => live(kind, trial.progress && cell(trial.progress));
  const progress = [
    [STEPS, running("steps", stepsBar)],
    [RECENT_LOSS, running("loss", ({ loss }) => score(loss))],
    [TIME_LEFT, running("left", timeLeft)],
  ];
  return new Map([
    ...metrics.map((field) => [field, (trial) => live("score", score(field.of(trial)))]),
    ...(fields.folds ? [[fields.folds, (trial) => live("folds", spread(trial, metric))]] : []),
    [STATUS, (trial) => badge(standing(trial))],
    [EPOCHS, (trial) => live("epochs", `${trial.epochs} / ${trial.target_epochs}`)],
    ...(fields.all.has(STEPS.name) ? progress : []),
    ...fields.varying.map((field) => [
      field,
      (trial) => h("span", { title: short(field.of(trial)) }, field.brief(trial)),
    ]),
  ]);
}

const stepsBar = (progress) => [
  stepsOf(progress),
  progress.planned_steps && bar(progress.steps / progress.planned_steps),
];

function heading({ sort, order, metric, mode }, field) {
  const reversed = order === "ascending" ? "descending" : "ascending";
  const onClick = () =>
    go({
      sort: !(mode && field === metric) && field.name,
      order: field === sort && reversed,
      page: null,
    });
  return h(
    "th",
    { key: field.name, scope: "col", "aria-sort": field === sort ? order : null },
    h(
      "button",
      { title: field.name, onClick },
      nameLines(field.title ?? field.name).map((line) => h("span", {}, line)),
    ),
  );
}

function row(page, trial, columns) {
  const checked = page.selected.includes(trial);
  const onClick = (event) => event.target.closest("button, label") || pick(trial.id);
  const box = h("input", {
    type: "checkbox",
    checked,
    "aria-label": `Select trial ${trial.id}`,
    onChange: () => toggle(trial.id),
  });
  return h(
    "tr",
    { key: trial.id, "data-trial": trial.id, class: checked ? "selected" : "", onClick },
    h(
      "th",
      { scope: "row" },
      h("label", {}, box, swatch(page.marks.get(trial.id)), trial.id),
      trial.parent != null && note(` from ${trial.parent}`),
    ),
    [...columns].map(([field, cell]) => h("td", { key: field.name }, cell(trial))),
    h("td", {}, h("div", { class: "actions" }, trialButtons(page, trial))),
  );
}
