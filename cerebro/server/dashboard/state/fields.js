// What can be said of a trial, by name: the columns of the table, and the words of the filter.
//
// A field is { name, of(trial) }. `of` gives undefined for a trial that lacks it. A field may also
// have a `title`, and a parameter has `brief(trial)`, its value as short text.

import { abridged, foldRange, short } from "../format.js";

// A trial that waits for its searcher is told apart from one that a user has paused.
export const standing = (trial) => (trial.waiting ? "waiting" : trial.status);

export const hasEnded = ({ status }) => status === "completed" || status === "stopped";

// Whether it has finished an epoch of its own, and has not failed.
export const hasTrained = (trial) => Object.keys(trial.metrics).length > 0;

// Whether `keep_models` has taken its files. In a search of any other status, a model that is
// missing may still have to be stored.
export const isDiscarded = ({ search }, trial) =>
  ["running", "completed"].includes(search.status) &&
  hasEnded(trial) &&
  hasTrained(trial) &&
  !trial.has_model;

// Whether the trial has trained long enough to have curves by step.
export const hasSteps = (trial) => trial.plotted_at != null;

export const ID = { name: "trial", of: (trial) => trial.id };
export const STATUS = { name: "status", of: standing };
export const EPOCHS = { name: "epochs", of: (trial) => trial.epochs };

const foldsOf = (metric) => ({
  name: "folds",
  title: `${metric.name} over folds`,
  of: (trial) => foldRange(trial, metric)?.reduce((low, high) => high - low),
});

const MOST_LETTERS = 26;

function paramOf(name, key, trials) {
  const of = (trial) => trial.flat.get(key);
  const texts = trials.map(of).filter((value) => typeof value !== "number");
  const cuts = abridged(texts.map(short), MOST_LETTERS);
  return { name, of, brief: (trial) => cuts.get(short(of(trial))) ?? short(of(trial)) };
}

// These are of running trials only.
const whileRunning = (name, key) => ({ name, of: (trial) => trial.progress?.[key] ?? undefined });
export const STEPS = whileRunning("steps_taken", "steps");
export const RECENT_LOSS = whileRunning("recent_loss", "loss");
export const TIME_LEFT = whileRunning("time_left", "seconds_left");

// The trial with `flat`: a Map of its parameters, with nested ones under dotted names.
export function withFlatParams(trial) {
  const entries = (params, prefix) =>
    Object.entries(params).flatMap(([name, value]) =>
      isNested(value) ? entries(value, `${prefix}${name}.`) : [[prefix + name, value]],
    );
  return { ...trial, flat: new Map(entries(trial.params, "")) };
}

const isNested = (value) =>
  typeof value === "object" &&
  value !== null &&
  !Array.isArray(value) &&
  Object.keys(value).length > 0;

// `chosen` names the metric on show.
export function fieldsOf(search, trials, chosen) {
  const [metricNames, paramNames] = [new Set([search.metric ?? "score"]), new Set()];
  for (const trial of trials) {
    for (const name in trial.metrics) metricNames.add(name);
    for (const name of trial.flat.keys()) paramNames.add(name);
  }
  const metrics = [...metricNames].map((name) => ({
    name,
    of: (trial) => trial.metrics[name] ?? undefined,
    isMeasured: true,
  }));
  const metric = metrics.find(({ name }) => name === chosen) ?? metrics[0];
  const folds = trials.some((trial) => foldRange(trial, metric)) ? foldsOf(metric) : null;
  const own = [ID, STATUS, EPOCHS, folds].filter(Boolean);
  if (search.status === "running" && trials.some(hasSteps)) own.push(STEPS, RECENT_LOSS, TIME_LEFT);
  const taken = new Set([...own, ...metrics].map(({ name }) => name));
  const params = [...paramNames].map((name) =>
    paramOf(taken.has(name) ? `params.${name}` : name, name, trials),
  );
  const all = new Map([...own, ...metrics, ...params].map((field) => [field.name, field]));
  return {
    all,
    metrics,
    metric,
    folds,
    params,
    varying: trials.length > 1 ? params.filter(variesAmong(trials)) : params,
  };
}

export const variesAmong = (trials) => (field) => {
  const first = JSON.stringify(field.of(trials[0]));
  return trials.some((trial) => JSON.stringify(field.of(trial)) !== first);
};

const collator = new Intl.Collator("en", { numeric: true });

// Numbers by size and all else as text. With either `sign`, what is missing comes last.
export function compare(one, other, sign = 1) {
  if (one === undefined || other === undefined) return (one === undefined) - (other === undefined);
  if (typeof one === "number" && typeof other === "number") return sign * (one - other);
  return sign * collator.compare(short(one), short(other));
}

export const sorted = (trials, field, sign) =>
  trials.toSorted((a, b) => compare(field.of(a), field.of(b), sign));

// The best first. `mode` says which way the metric is better.
export const ranked = (trials, metric, mode) => sorted(trials, metric, mode === "max" ? -1 : 1);
