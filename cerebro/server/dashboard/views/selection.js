// The panel beside the curves: one trial in full, or several side by side.

import { describe, distinctly, exact, score, short, spread, stepsOf, timeLeft } from "../format.js";
import { open, select } from "../state/address.js";
import { ranked, standing, variesAmong } from "../state/fields.js";
import { downloadButtons, modelButton, trialButtons } from "../steering/buttons.js";
import { h } from "../vendor/preact.mjs";
import { badge, card, note, scroller, swatch } from "./parts.js";

// While no trial is selected, it shows that of the table's first row.
export function selection(page, rows) {
  const { selected, trials } = page;
  const clear = selected.length
    ? h("button", { class: "small", onClick: () => select([]) }, "Clear selection")
    : note("Tick trials to compare them");
  if (selected.length > 1) return comparison(page, clear);
  const trial = selected[0] ?? trials[rows.ids[0]];
  return trial
    ? detail(page, trial, clear)
    : card("selection", "No trial", null, note("No trial passes the filter."));
}

const pairs = (entries) =>
  h(
    "dl",
    {},
    entries.map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value))),
  );

function detail(page, trial, clear) {
  const own = (fields, text) =>
    fields.filter((f) => f.of(trial) !== undefined).map((f) => [f.name, text(f.of(trial))]);
  const facts = [
    ["epochs", `${trial.epochs} of ${trial.target_epochs}`],
    ...(trial.progress ? progressFacts(trial.progress) : []),
    trial.best_epoch != null && ["best epoch", trial.best_epoch],
    trial.parent != null && ["copy of", `trial ${trial.parent}`],
    ...own(page.fields.metrics, score),
    ...(trial.fold_metrics[page.metric.name] ?? []).map((value, fold) => [
      `${page.metric.name} of fold ${fold}`,
      score(value),
    ]),
  ];
  return card(
    "selection",
    [swatch(page.marks.get(trial.id)), `Trial ${trial.id}`],
    [badge(standing(trial)), clear],
    h("div", { class: "actions" }, trialButtons(page, trial), downloadButtons(page, trial)),
    scroller(
      `Trial ${trial.id}'s parameters and results`,
      trial.error && failure(trial),
      h(
        "div",
        { class: "columns" },
        pairs(own(page.fields.params, exact)),
        pairs(facts.filter(Boolean)),
      ),
    ),
  );
}

const progressFacts = (progress) => [
  ["steps", stepsOf(progress)],
  ["recent loss", score(progress.loss)],
  progress.learning_rate != null && ["learning rate", short(progress.learning_rate)],
  ["steps a second", short(progress.steps_per_s)],
  ["time left", timeLeft(progress)],
];

const failure = ({ id, cause, error }) =>
  h(
    "div",
    { class: "error", key: id },
    h("p", { class: "cause" }, cause),
    cause !== error && h("details", {}, h("summary", {}, "The whole error"), h("pre", {}, error)),
  );

function comparison(page, clear) {
  const { selected, fields, marks, metric, mode } = page;
  const line = (name, cell) =>
    h(
      "tr",
      {},
      h("th", { scope: "row", title: name }, name),
      selected.map((trial, n) => h("td", {}, cell(trial, n))),
    );
  const comparable = new Set(selected.map((trial) => trial.row_set).filter(Boolean)).size < 2;
  const best = comparable && mode ? metric.of(ranked(selected, metric, mode)[0]) : undefined;
  const scores = distinctly(selected.map(metric.of), score);
  const result = (trial, n) =>
    best !== undefined && metric.of(trial) === best
      ? h("strong", {}, scores[n], " best")
      : scores[n];
  const difference = (field) => {
    const texts = distinctly(selected.map(field.of), (value) =>
      value === undefined ? "–" : short(value),
    );
    return line(field.name, (_, n) => texts[n]);
  };
  const differing = fields.params.filter(variesAmong(selected));
  const shared = describe(
    selected[0],
    fields.params.filter((field) => !differing.includes(field)),
  );
  const titles = selected.map(({ id }) =>
    h(
      "th",
      { scope: "col" },
      h(
        "button",
        { "aria-label": `Open trial ${id}`, onClick: () => open(id) },
        swatch(marks.get(id)),
        `Trial ${id}`,
      ),
    ),
  );
  return card(
    "selection",
    `Comparing ${selected.length} trials`,
    clear,
    scroller(
      "The selected trials, side by side",
      h(
        "table",
        {},
        h("thead", {}, h("tr", {}, h("td"), titles)),
        h(
          "tbody",
          {},
          line(metric.name, result),
          fields.folds && line(fields.folds.title, (trial) => spread(trial, metric)),
        ),
        h("tbody", { class: "differences" }, differing.map(difference)),
        h(
          "tbody",
          {},
          line("status", (trial) => badge(standing(trial))),
          line("epochs", (trial) => trial.epochs),
          line("model", (trial) =>
            trial.has_model ? modelButton(page, trial, { brief: true }) : "–",
          ),
          fields.metrics
            .filter((field) => field !== metric)
            .map((field) => line(field.name, (trial) => score(field.of(trial)))),
        ),
      ),
      shared && h("p", { class: "note" }, `The same in all: ${shared}`),
    ),
  );
}
