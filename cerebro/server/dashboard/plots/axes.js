// The axes of the parallel coordinates: where each puts a value, and which values a stretch of it
// has.
//
// An axis is { field, scale, placeOf(trial), terms(low, high) }. `scale` is for Chart.js, a place
// is a number on that scale, and `terms` are the filter's, less the field's name.

import { abridged, short, tick } from "../format.js";
import { compare } from "../state/fields.js";
import { quoted } from "../state/filter.js";

const MOST_LEVELS = 8; // so few numbers, if some of them recur, are a parameter's options

export function axesOf({ trials, fields, metric, mode }) {
  const axisOf = (field) => {
    const values = trials.map(field.of).filter((value) => value !== undefined);
    const distinct = new Set(values).size;
    const options = field !== metric && distinct <= MOST_LEVELS && distinct < values.length;
    const numeric = !options && distinct > 1 && values.every((value) => typeof value === "number");
    const axis = (numeric ? rangeOf : levelsOf)(field, values);
    axis.scale.reverse = field === metric && mode === "min"; // the best are at the top
    return { field, lacking: values.length < trials.length, ...axis };
  };
  return [...fields.varying, metric].map(axisOf);
}

function rangeOf(field, values) {
  const [min, max] = [Math.min, Math.max].map((choose) => values.reduce((a, b) => choose(a, b)));
  const log = min > 0 && max / min > 50;
  return {
    scale: {
      type: log ? "logarithmic" : "linear",
      min,
      max,
      ticks: { callback: tick },
      afterBuildTicks: log ? thinned : undefined,
    },
    placeOf: field.of,
    terms: (low, high) =>
      [low > min && `>=${short(low)}`, high < max && `<=${short(high)}`].filter(Boolean),
  };
}

// Keeps a logarithmic scale's powers of ten, and over few decades, three times those.
function thinned(scale) {
  const leads = scale.max / scale.min > 2000 ? /^1e/ : /^[13]e/;
  scale.ticks = scale.ticks.filter(({ value }) =>
    leads.test(Number(value.toPrecision(6)).toExponential()),
  );
}

function levelsOf(field, values) {
  const levels = [...new Set([...new Set(values)].sort(compare).map(short))];
  const places = new Map(levels.map((level, place) => [level, place]));
  const cuts = abridged(levels, 13);
  const ticks = {
    precision: 0,
    maxTicksLimit: 12,
    callback: (place) => cuts.get(levels[place]),
  };
  return {
    scale: { type: "linear", min: -0.25, max: levels.length - 0.75, ticks },
    placeOf: (trial) =>
      field.of(trial) === undefined ? undefined : places.get(short(field.of(trial))),
    terms(low, high) {
      const within = levels.filter((_, place) => low <= place && place <= high);
      return within.length ? [`=${within.map(quoted).join(",")}`] : [];
    },
  };
}
