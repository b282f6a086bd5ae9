// The selected trial.

import { trialButtons } from "./actions.js";
import { $, arrange, badge, html, show, swatch } from "./dom.js";
import { score, short, standing } from "./format.js";

const pairs = (entries) => entries.map(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

const PARTS = {
  head: ["header"],
  actions: ["div", { class: "actions" }],
  error: ["pre", { class: "error" }],
  params: ["dl"],
  latest: ["dl"],
};

export function drawDetail(page) {
  const trial = page.trials[page.selected];
  const [head, actions, error, params, latest] = arrange($("detail"), Object.keys(PARTS), (key) =>
    html(...PARTS[key]),
  );
  const identity = [page.search.name, page.search.status, trial?.id, trial?.status, trial?.held, trial?.has_model];
  show(head, identity, () =>
    trial
      ? [html("h2", {}, swatch(trial.id), `Trial ${trial.id}`), badge(standing(trial))]
      : html("span", { class: "note" }, "There is no trial yet."),
  );
  show(actions, identity, () => trial && trialButtons(page, trial, true));
  show(error, trial?.error ?? null, () => trial?.error?.trim().split("\n").at(-1));
  show($("traceback"), trial?.error ?? null, () => trial?.error);
  error.hidden = !trial?.error;
  $("traceback").hidden = !trial?.error?.trim().includes("\n");
  const given = Object.entries(trial?.params ?? {}).map(([name, value]) => [name, short(value)]);
  show(params, given, () => pairs(given));
  const history = Object.entries(page.histories[trial?.id] ?? {});
  const results = !trial ? [] : [
    ["epochs", `${trial.epochs} of ${trial.target_epochs}`],
    ...(trial.parent == null ? [] : [["copy of", `trial ${trial.parent}`]]),
    ...(trial.best_epoch == null ? [] : [["best epoch", String(trial.best_epoch)]]),
    ...(trial.fold_scores ?? []).map((value, fold) => [`fold ${fold}`, score(value)]),
    ...history.map(([name, values]) => [name, values.at(-1)]).map(([name, value]) => [
      name,
      value == null || typeof value === "number" ? score(value) : short(value),
    ]),
  ];
  show(latest, results, () => pairs(results));
}
