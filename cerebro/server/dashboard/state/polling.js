// The loops that keep the store up to date. Each has its own pace, so a slow one delays no other.

import { go } from "./address.js";
import { Refusal, get, pathOf } from "./api.js";
import { withFlatParams } from "./fields.js";
import { currentPage } from "./page.js";
import { onChange, store, update } from "./store.js";

export const SEARCHES_A_PAGE = 25;
const HIDDEN_MS = 15_000;
const SLOW_MS = 5000;

const wakers = new Map(); // by step
const troubles = new Map(); // likewise
let visit = new AbortController(); // aborted when the user opens another search

const wake = (...steps) => steps.forEach((step) => wakers.get(step)());

// Asks the server again at once, even if live updates are off.
export const refresh = () => wake(...wakers.keys());

// `signIn` is called whenever the server refuses the token.
export function startPolling(signIn) {
  for (const step of [loadSearches, loadHops, loadSteps]) repeat(step, 3000, signIn);
  for (const step of [loadSearch, loadHistories, loadImportances]) repeat(step, 1000, signIn);
  document.onvisibilitychange = () => store.live && refresh();
  let open = store.address.search;
  onChange((changes) => {
    if (open !== store.address.search) {
      open = store.address.search;
      visit.abort();
      visit = new AbortController();
      wake(loadSearch);
    }
    if (changes.address || changes.trials) wake(loadHistories, loadImportances);
    if (changes.address || (changes.trials && !(store.live && store.steps.size))) wake(loadSteps);
    if (changes.trials && !(store.live && store.hops)) wake(loadHops);
  });
}

async function repeat(step, ms, signIn) {
  for (let asked = true; ;) {
    const woken = Promise.withResolvers();
    wakers.set(step, () => woken.resolve(true));
    if (asked || store.live) await attempt(step, signIn);
    setTimeout(woken.resolve, document.hidden ? HIDDEN_MS : ms, false);
    asked = await woken.promise;
  }
}

async function attempt(step, signIn) {
  const { signal } = visit;
  try {
    await step(signal);
    report(step, null);
  } catch (error) {
    if (signal.aborted) return report(step, null);
    if (error.status === 401) return signIn();
    report(step, error instanceof Refusal ? error.message : "The server does not answer.");
    console.warn(error);
  }
}

// Notes what is wrong with a step, if anything. The page shows the oldest trouble.
function report(step, words) {
  if (words) troubles.set(step, words);
  else troubles.delete(step);
  const [trouble = null] = troubles.values();
  if (trouble !== store.trouble) update({ trouble });
}

async function loadSearches() {
  const searches = await get(`?offset=${store.offset}&limit=${SEARCHES_A_PAGE}`);
  update({ searches });
  if (!store.address.search && searches.items.length) go({ search: searches.items[0].name });
}

async function loadSearch(signal) {
  const name = store.address.search;
  if (!name) return;
  const slow = setTimeout(report, SLOW_MS, loadSearch, "The server is slow to answer.");
  const changes = await changesTo(name, signal)
    .catch((error) => {
      if (![404, 503].includes(error.status)) throw error;
      return { search: null, missing: { name, why: error.message } };
    })
    .finally(() => clearTimeout(slow));
  if (changes && name === store.address.search) update(changes);
}

// Only the trials that have changed are fetched, so a large search costs no more than a small one.
async function changesTo(name, signal) {
  const [path, known] = [pathOf(name), store.search];
  const search = await get(path, signal);
  if (JSON.stringify(search) === JSON.stringify(known)) return null;
  const same = isSameRun(search, known) && search.events >= known.events;
  const after = same && search.status === known.status ? known.events : 0;
  const trials = after ? [...store.trials] : [];
  for (const trial of await trialsAfter(path, after, signal))
    trials[trial.id] = withFlatParams(trial);
  return {
    search,
    trials,
    missing: null,
    ...(!same && { histories: new Map(), steps: new Map(), importances: null, hops: null }),
  };
}

// A search that came to nothing may have left its name to another.
const isSameRun = (one, other) => one.name === other?.name && one.created_at === other.created_at;

async function trialsAfter(path, after, signal) {
  let trials = [];
  for (let total = 1; trials.length < total;) {
    const reply = await get(`${path}/trials?after=${after}&offset=${trials.length}`, signal);
    [trials, total] = [trials.concat(reply.items), reply.total];
  }
  return trials;
}

async function loadHops(signal) {
  const search = currentPage()?.search;
  if (!search || search.events === store.hops?.events) return;
  const items = await get(`${pathOf(search.name)}/hops`, signal);
  if (isSameRun(search, store.search)) update({ hops: { items, events: search.events } });
}

async function loadHistories(signal) {
  const [page, known] = [currentPage(), store.histories];
  const stale = page?.plotted.filter(({ id, epochs }) => epochs !== (known.get(id)?.epochs ?? 0));
  if (!stale?.length) return;
  const found = await getOfTrials(page, "histories", stale, signal);
  const fresh = stale.map(({ id, epochs }) => [id, { epochs, history: found[id] }]);
  if (known === store.histories) update({ histories: new Map([...known, ...fresh]) });
}

async function loadSteps(signal) {
  const [page, known] = [currentPage(), store.steps];
  if (!page || page.curve === "epochs") return;
  const stale = page.plotted.filter(
    ({ id, plotted_at }) => plotted_at !== (known.get(id)?.plottedAt ?? null),
  );
  if (!stale.length) return;
  const found = await getOfTrials(page, "steps", stale, signal);
  const fresh = stale.map(({ id, plotted_at }) => [
    id,
    { plottedAt: plotted_at, points: found[id] },
  ]);
  if (known === store.steps) update({ steps: new Map([...known, ...fresh]) });
}

function getOfTrials({ search }, route, trials, signal) {
  const query = new URLSearchParams(trials.map(({ id }) => ["trial", id]));
  return get(`${pathOf(search.name)}/${route}?${query}`, signal);
}

// They are slow to work out, so a search that moves on gets a twentieth of the server's time for
// them.
async function loadImportances(signal) {
  const page = currentPage();
  if (!page?.trials.length || !page.mode) return;
  const [{ name, progress }, metric, mode] = [page.search, page.metric.name, page.mode];
  const known = page.importances;
  if (known && (known.epochs === progress.epochs || Date.now() < known.freshUntil)) return;
  const began = Date.now();
  const shares = await get(
    `${pathOf(name)}/importances?${new URLSearchParams({ metric, mode })}`,
    signal,
  ).catch((error) => {
    if (error.status !== 422) throw error;
    return {}; // too few trials have a score
  });
  const freshUntil = began + Math.max(3000, 20 * (Date.now() - began));
  if (isSameRun(page.search, store.search))
    update({ importances: { metric, mode, shares, epochs: progress.epochs, freshUntil } });
}
