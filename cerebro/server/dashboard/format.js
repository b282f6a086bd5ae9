// Values as short text.

// Four significant digits, or more for a number such as 0.99995, which those would turn into 1.
function digitsOf(value) {
  const gap = 1 - Math.abs(value);
  return gap > 0 ? Math.max(4, 2 + Math.floor(-Math.log10(gap))) : 4;
}

function rounded(value, digits) {
  const [near, size] = [Number(value.toPrecision(digits)), Math.abs(value)];
  return size && (size < 1e-4 || size >= 1e6) ? near.toExponential() : String(near);
}

// A value in full. Text has no quotes, and a missing value is empty.
export const exact = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

export const short = (value) =>
  typeof value !== "number" || Number.isSafeInteger(value)
    ? exact(value)
    : rounded(value, digitsOf(value));

// An axis's label. Ticks may lie close together, so only the noise of floats is rounded away.
export const tick = (value) => rounded(value, 12);

// The values as `text` writes them, or with as many more digits as tell apart those that differ.
export function distinctly(values, text) {
  const kinds = new Set(values.map((value) => JSON.stringify(value))).size;
  let texts = values.map(text);
  for (let digits = 5; new Set(texts).size < kinds && digits <= 17; digits++)
    texts = values.map((value) =>
      typeof value === "number" ? rounded(value, digits) : (JSON.stringify(value) ?? text(value)),
    );
  return texts;
}

export const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

// A Map from each text to about `most` of its letters: those that tell it from the others.
export function abridged(texts, most) {
  const sorted = [...new Set(texts)].sort();
  const shared = (one, other = "") => [...one].findIndex((letter, n) => letter !== other[n]);
  const cut = (text, n) => {
    const differs = Math.max(...[n - 1, n + 1].map((at) => shared(text, sorted[at])));
    const start = Math.min(differs - 3, text.length - most + 1);
    if (text.length <= most || differs < most - 4) return clipped(text, most);
    return clipped(`…${text.slice(start)}`, most);
  };
  const cuts = sorted.map(cut);
  if (new Set(cuts).size < sorted.length) return abridged(sorted, most + 4);
  return new Map(sorted.map((text, n) => [text, cuts[n]]));
}

// A nested parameter's name on two lines, as in ["optimizer.", "momentum"].
export const nameLines = (name) => name.split(/(?<=\.)(?=[^.]+$)/);

export function score(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const isCount = size >= 10 && Number.isInteger(value); // such as a model's parameters
  if ((isCount || size >= 1000) && size < 1e9) return value.toFixed(0);
  return value.toPrecision(digitsOf(value));
}

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (fraction) => `${Math.floor(100 * fraction)}%`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 60) return `${Math.round(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// A running trial's steps, as in "1,200 / 4,000".
export const stepsOf = ({ steps, planned_steps }) =>
  planned_steps ? `${count(steps)} / ${count(planned_steps)}` : count(steps);

export function timeLeft({ validating, seconds_left }) {
  if (validating) return "validating";
  return seconds_left == null ? "–" : duration(Math.max(1, seconds_left));
}

// A trial's values of these fields, as in "lr=0.01, width=8".
export const describe = (trial, fields) =>
  fields
    .filter((field) => field.of(trial) !== undefined)
    .map((field) => `${field.name}=${field.brief?.(trial) ?? short(field.of(trial))}`)
    .join(", ");

// The lowest and the highest of a trial's folds' values of a metric; null if any fold lacks it.
export function foldRange(trial, metric) {
  const values = trial.fold_metrics[metric.name];
  return values?.every(Number.isFinite) ? [Math.min(...values), Math.max(...values)] : null;
}

export const spread = (trial, metric) => foldRange(trial, metric)?.map(score).join(" to ") ?? "";
