// The open search as the user has chosen to see it: all that views and plots draw from.

import { ID, fieldsOf, hasSteps, ranked, sorted } from "./fields.js";
import { filterOf } from "./filter.js";
import { PALETTE, marksOf } from "./marks.js";
import { store } from "./store.js";

export const STEP_CURVES = new Map([
  ["loss", "Training loss"],
  ["learning_rate", "Learning rate"],
  ["steps_per_s", "Steps a second"],
]);

const MOST_CURVES = 30;

// The same object for as long as nothing in it changes; null until the search has been fetched.
export function currentPage() {
  const { search, trials, address, hops, histories, steps, importances, dark } = store;
  return search?.name === address.search
    ? pageOf(search, trials, address, hops, histories, steps, importances, dark)
    : null;
}

// A function that works out its result again only if its arguments differ from the last ones.
function remembering(compute) {
  let [last, result] = [[], null];
  return (...given) => {
    if (given.some((each, n) => each !== last[n])) [last, result] = [given, compute(...given)];
    return result;
  };
}

const pageOf = remembering((search, trials, address, hops, histories, steps, importances) => {
  const view = viewOf(search, trials, address);
  const current = importances?.metric === view.metric.name && importances.mode === view.mode;
  return {
    search,
    trials,
    address,
    hops,
    histories,
    steps,
    importances: current ? importances : null,
    ...view,
  };
});

const viewOf = remembering((search, trials, address) => {
  const fields = fieldsOf(search, trials, address.metric);
  const [{ metric }, [own]] = [fields, fields.metrics];
  const mode =
    metric === own ? (search.mode ?? "min") : (address.mode ?? search.modes[metric.name] ?? null);
  const sort = fields.all.get(address.sort) ?? (mode ? metric : ID);
  const order = address.order ?? (sort === metric && mode === "max" ? "descending" : "ascending");
  const { passes, problem } = filterOf(address.filter, fields.all);
  const listed = sorted(trials.filter(passes), sort, order === "descending" ? -1 : 1);
  const [leader] = ranked(
    trials.filter((trial) => trial.score != null),
    own,
    search.mode,
  );
  const selected = address.selected.map((id) => trials[id]).filter(Boolean);
  const featured = selected.length ? selected : listed.slice(0, PALETTE.length);
  return {
    fields,
    metric,
    mode, // which way that metric is better; null until the user says, if its name does not
    sort,
    order,
    problem, // with the filter
    listed, // the trials that pass the filter, in the table's order
    leader, // by the search's own metric, whether or not it has ended
    selected,
    featured, // those that have a colour
    curve: curveOf(address, trials),
    marks: marksOf(featured),
    plotted: selected.length > 1 ? selected : withContext(featured, listed),
  };
});

// "epochs", or what is plotted by step: by default the loss, until some trial has a second epoch.
function curveOf({ curve }, trials) {
  if (!trials.some(hasSteps)) return "epochs";
  if (curve === "epochs" || STEP_CURVES.has(curve)) return curve;
  return trials.some(({ epochs }) => epochs > 1) ? "epochs" : "loss";
}

// The featured trials, some that are running, and the head of the table.
function withContext(featured, listed) {
  const running = listed.filter((trial) => trial.status === "running").slice(0, MOST_CURVES / 3);
  return [...new Set([...featured, ...running, ...listed.slice(0, MOST_CURVES)])].slice(
    0,
    MOST_CURVES,
  );
}
