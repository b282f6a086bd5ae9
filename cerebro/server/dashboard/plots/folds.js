// The spread of cross-validated trials' scores over their folds.

import { foldRange, score, spread, tick } from "../format.js";
import { h } from "../vendor/preact.mjs";
import { card, note } from "../views/parts.js";
import { Plot, axis, ofTrials, themed } from "./plot.js";

const MOST_TRIALS = 12;

const trialsOf = ({ plotted, metric }) =>
  plotted.filter((trial) => foldRange(trial, metric)).slice(0, MOST_TRIALS);

export function folds(page) {
  const trials = trialsOf(page);
  const label = trials.map((trial) => `Trial ${trial.id}: ${spread(trial, page.metric)}`).join(", ");
  return (
    trials.length > 0 &&
    card(
      "folds",
      "Folds",
      note(
        `A mark is one fold's ${page.metric.name}, and the bar is their mean. Trials that overlap may differ by chance.`,
      ),
      h(Plot, { page, configure, label, height: 40 + 24 * trials.length }),
    )
  );
}

function configure(page) {
  const trials = trialsOf(page);
  const point = (trial, x, what) => ({
    x,
    y: `Trial ${trial.id}`,
    trial: trial.id,
    words: () => `Trial ${trial.id}, ${what}: ${score(x)}`,
  });
  const rows = trials.map((trial) => {
    const { colour = themed("neutral"), shape = "circle" } = page.marks.get(trial.id) ?? {};
    const values = trial.fold_metrics[page.metric.name];
    const data = values.map((x, fold) => point(trial, x, `fold ${fold}`));
    return {
      data,
      showLine: true,
      borderWidth: 1,
      borderColor: colour,
      backgroundColor: colour,
      pointStyle: shape,
      pointRadius: 4,
    };
  });
  const means = {
    data: trials.map((trial) => point(trial, page.metric.of(trial), "mean")),
    pointStyle: "line",
    pointRotation: 90,
    pointRadius: 8,
    borderWidth: 2,
    borderColor: themed("text"),
  };
  const labels = trials.map(({ id }) => `Trial ${id}`);
  return {
    type: "scatter",
    data: { datasets: [means, ...rows] },
    options: {
      ...ofTrials(),
      scales: {
        x: axis({ ticks: { callback: tick } }),
        y: axis({ type: "category", labels, offset: true, grid: { display: false } }),
      },
    },
  };
}
