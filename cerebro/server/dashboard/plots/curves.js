// Learning curves by epoch or by step, with their legend and the choice of the metric.

import { clipped, count, counted, describe, score, tick } from "../format.js";
import { go, toggle } from "../state/address.js";
import { hasSteps } from "../state/fields.js";
import { STEP_CURVES } from "../state/page.js";
import { h } from "../vendor/preact.mjs";
import { card, checkbox, dropdown, note, swatch } from "../views/parts.js";
import { Plot, axis, ofTrials, placeholder, themed } from "./plot.js";

const OUTLYING = 10; // a curve that strays this many times as far as is usual has diverged

export function curves(page) {
  const { plotted, trials, metric } = page;
  const name = STEP_CURVES.get(page.curve) ?? metric.name;
  const label = `${name} by ${unitOf(page)}, for ${counted(plotted.length, "trial")}. The table has their values.`;
  return card(
    "curves",
    "Learning curves",
    [
      note(plotted.length < trials.length && `${plotted.length} of ${count(trials.length)}`),
      controls(page),
    ],
    plotted.some(isByStep(page) ? hasSteps : ({ epochs }) => epochs)
      ? h(Plot, { page, configure, label })
      : placeholder(whyEmpty(page)),
    boundOf(page) && note("Curves that diverged run off the scale."),
    legend(page),
  );
}

const isByStep = ({ curve }) => curve !== "epochs";
const unitOf = (page) => (isByStep(page) ? "step" : "epoch");

function whyEmpty(page) {
  if (!page.plotted.length) return "No trial passes the filter.";
  return isByStep(page) ? "No steps have been reported." : "No epoch has ended yet.";
}

function controls({ trials, fields, metric, mode, curve, address }) {
  const kinds = [
    ["epochs", "Metric by epoch"],
    ...[...STEP_CURVES].map(([key, name]) => [key, `${name} by step`]),
  ];
  const names = fields.metrics.map(({ name }) => [name, name]);
  const modes = [
    ...(mode ? [] : [["", "not ranked"]]),
    ["min", "lower is better"],
    ["max", "higher is better"],
  ];
  const rank = (changes) => go({ ...changes, sort: null, order: null, page: null });
  return [
    checkbox("Log scale", address.log, (log) => go({ log })),
    trials.some(hasSteps) &&
      dropdown({ value: curve, "aria-label": "Curve" }, kinds, (curve) => go({ curve })),
    dropdown({ value: metric.name, "aria-label": "Metric" }, names, (metric) =>
      rank({ metric, mode: null }),
    ),
    metric !== fields.metrics[0] &&
      dropdown({ value: mode ?? "", "aria-label": "Direction" }, modes, (mode) => rank({ mode })),
  ];
}

function legend({ featured, selected, marks, fields }) {
  const entry = (trial) =>
    h(
      "button",
      {
        key: trial.id,
        "aria-label": `Trial ${trial.id}`,
        "aria-pressed": selected.includes(trial),
        title: describe(trial, fields.varying),
        onClick: () => toggle(trial.id),
      },
      swatch(marks.get(trial.id)),
      trial.id,
    );
  return h(
    "div",
    { class: "legend", role: "group", "aria-label": "Legend" },
    note("Trial"),
    featured.map(entry),
  );
}

// A trial's lines, each a list of { x, value, fold }. By step, each fold has one.
function linesOf(page, trial) {
  if (!isByStep(page)) {
    const values = page.histories.get(trial.id)?.history[page.metric.name] ?? [];
    return [values.map((value, n) => ({ x: n + 1, value }))];
  }
  const points = (page.steps.get(trial.id)?.points ?? []).map((point) => ({
    x: point.step,
    value: point[page.curve],
    fold: point.fold,
  }));
  return [...Map.groupBy(points, ({ fold }) => fold).values()];
}

// The axis's `min` or `max`, if a trial that diverged would flatten all the other curves.
// A selected trial is always shown whole, as is every trial on a log scale.
function boundOf(page) {
  if (isByStep(page) ? page.curve !== "loss" : !page.mode) return null;
  const sign = page.mode === "max" && !isByStep(page) ? -1 : 1;
  const ranges = page.plotted.flatMap((trial) => {
    const costs = linesOf(page, trial)
      .flatMap((line) => line.map(({ value }) => value))
      .filter(Number.isFinite)
      .map((value) => sign * value)
      .sort((a, b) => a - b);
    return costs.length ? [{ trial, best: costs[0], worst: costs.at(-1) }] : [];
  });
  if (page.address.log || !ranges.length) return null;
  const best = Math.min(...ranges.map((range) => range.best));
  const median = ranges.map(({ worst }) => worst).sort((a, b) => a - b)[(ranges.length - 1) >> 1];
  const fence = best + OUTLYING * (Math.max(median - best, Math.abs(best)) || Infinity);
  const whole = ranges.filter(
    ({ trial, worst }) => worst <= fence || page.selected.includes(trial),
  );
  const limit = Math.max(...whole.map(({ worst }) => worst));
  if (ranges.every(({ worst }) => worst <= limit)) return null;
  const room = (limit - best || Math.abs(best)) / 10;
  return sign > 0 ? { max: limit + room } : { min: -limit - room };
}

function configure(page) {
  const y = {
    type: page.address.log ? "logarithmic" : "linear",
    ticks: { maxTicksLimit: 9, includeBounds: false, callback: tick },
    ...boundOf(page),
  };
  const x = {
    type: "linear",
    title: unitOf(page),
    ...(isByStep(page)
      ? { min: 0 }
      : { min: 1, max: Math.max(2, ...page.plotted.map(({ epochs }) => epochs)) }),
    ticks: { precision: 0, includeBounds: false },
    grid: { display: false },
  };
  const datasets = page.plotted.flatMap((trial) =>
    linesOf(page, trial).map((line) => datasetOf(page, trial, line)),
  );
  return {
    type: "line",
    data: { datasets },
    options: {
      ...ofTrials(),
      parsing: false,
      interaction: { mode: "nearest", intersect: false },
      scales: { x: axis(x), y: axis(y) },
    },
  };
}

function datasetOf(page, trial, line) {
  const { marks, fields, address } = page;
  const mark = marks.get(trial.id);
  const colour = mark?.colour ?? themed("faint");
  const data = line.map(({ x, value, fold }) => ({
    x,
    y: Number.isFinite(value) && !(address.log && value <= 0) ? value : null,
    trial: trial.id,
    words: () => [
      `Trial ${trial.id}, ${fold == null ? "" : `fold ${fold}, `}${unitOf(page)} ${count(x)}: ${score(value)}`,
      clipped(describe(trial, fields.varying), 110),
    ],
  }));
  return {
    label: `Trial ${trial.id}`,
    data,
    borderColor: colour,
    backgroundColor: colour,
    borderWidth: mark ? 2 : 1,
    pointStyle: mark?.shape ?? "circle",
    pointRadius: data.map((_, n) => (n < data.length - 1 ? 0 : mark ? 4 : 2)),
    clip: 6,
  };
}
