// Values as short text.

export function short(value) {
  if (value === undefined) return "";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const size = Math.abs(value);
  return size < 1e-4 || size >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

export const score = (value) => (value == null ? "–" : value.toPrecision(4));

export const count = (number) => number.toLocaleString("en");

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 60) return `${Math.round(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const describe = (params) =>
  Object.entries(params).map(([name, value]) => `${name}=${short(value)}`).join(", ");

// A trial that its searcher has paused is told apart from one that a user has.
export function standing(trial) {
  const waits = trial.status === "paused" && !trial.held && trial.epochs >= trial.target_epochs;
  return waits ? "waiting" : trial.status;
}

// About `wanted` round numbers from `low` to `high`.
export function ticks(low, high, wanted, leastStep = 0) {
  const rough = Math.max((high - low) / wanted, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}
