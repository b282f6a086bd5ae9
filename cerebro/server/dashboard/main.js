// What the page knows, and the loop that keeps it up to date.

import { Refusal, get, keepToken, pathOf } from "./api.js";
import { chooseMetric, drawCurves, plotted } from "./curves.js";
import { drawDetail } from "./detail.js";
import { ask } from "./dialog.js";
import { $, html } from "./dom.js";
import { drawHead, drawSearches, linkTo } from "./overview.js";
import { drawTable, resetTable, showMoreRows } from "./table.js";
import { drawTimeline } from "./timeline.js";

const PAGE = 25;
const [VISIBLE_MS, HIDDEN_MS] = [1000, 15_000];

let offset = 0;
let stamp = null;
let picked = null;
let shown = 0;
let wake = () => {};
let woken = false;

const page = {
  search: null,
  trials: [],
  histories: {},
  hops: [],

  get leader() {
    const sign = this.search.mode === "max" ? 1 : -1;
    const scored = this.trials.filter((trial) => trial.score != null);
    return scored.reduce((best, trial) => (sign * (trial.score - best.score) > 0 ? trial : best), scored[0]);
  },

  // Until the user picks one it is the leader, though it never changes under the pointer.
  get selected() {
    if (!this.trials[shown] || !$("detail").matches(":hover")) shown = this.leader?.id ?? 0;
    return picked ?? shown;
  },

  select(id) {
    picked = id;
    this.draw();
    this.refresh();
  },

  draw() {
    $("search").hidden = !this.search;
    if (this.search) for (const draw of [drawHead, drawTable, drawCurves, drawDetail, drawTimeline]) draw(this);
  },

  refresh() {
    woken = true;
    wake();
  },
};

const fragment = () => new URLSearchParams(location.hash.slice(1));

function say(words) {
  page.search = null;
  $("nothing").textContent = words;
}

async function update() {
  if (fragment().has("token")) {
    keepToken(fragment().get("token"));
    history.replaceState(null, "", location.pathname);
  }
  const searches = await get(`?offset=${offset}&limit=${PAGE}`);
  const name = fragment().get("search") ?? searches.items[0]?.name;
  drawSearches(searches, name);
  if (name === undefined) {
    say("This store has no searches yet. Post a job to /api/v1/searches, or run one on this store from Python or the command line.");
  } else {
    if (!fragment().has("search")) history.replaceState(null, "", linkTo(name));
    await load(name).catch((error) => {
      if (![404, 503].includes(error.status)) throw error;
      say(error.message);
    });
  }
  $("nothing").hidden = Boolean(page.search);
  page.draw();
}

async function load(name) {
  const path = pathOf(name);
  const search = await get(path);
  const other = search.name !== page.search?.name || search.created_at !== page.search.created_at;
  const latest = `${search.events} ${search.status}`;
  if (other || latest !== stamp) {
    const [trials, hops] = await Promise.all([allTrials(path), get(`${path}/hops`)]);
    if (other) {
      picked = null;
      page.histories = {};
      resetTable();
    }
    Object.assign(page, { trials, hops });
    stamp = latest;
  }
  page.search = search;
  const known = (id) => page.histories[id] && (Object.values(page.histories[id])[0]?.length ?? 0);
  const stale = plotted(page).filter((id) => known(id) !== page.trials[id].epochs);
  if (stale.length) {
    Object.assign(page.histories, await get(`${path}/histories?${stale.map((id) => `trial=${id}`).join("&")}`));
  }
}

async function allTrials(path) {
  let trials = [];
  for (let total = 1; trials.length < total; ) {
    const reply = await get(`${path}/trials?offset=${trials.length}`);
    [trials, total] = [trials.concat(reply.items), reply.total];
  }
  return trials;
}

function signIn() {
  const token = html("input", { type: "password", required: true, autocomplete: "current-password" });
  ask({
    title: "Sign in",
    words: "The server printed its token when it started, unless CEREBRO_TOKEN set it.",
    fields: [["Token", token]],
    verb: "Sign in",
    cancellable: false,
    async submit() {
      keepToken(token.value);
      await get("?limit=1").catch((error) => {
        throw error.status === 401 ? new Error("That is not this server's token.") : error;
      });
      page.refresh();
    },
  });
}

const redraw = (change) => (event) => {
  change?.(event.target.value);
  page.draw();
  page.refresh();
};

$("metric").onchange = redraw(chooseMetric);
$("log").onchange = $("span").onchange = $("filter").oninput = redraw();
$("more").onclick = redraw(showMoreRows);
$("newer").onclick = redraw(() => (offset = Math.max(0, offset - PAGE)));
$("older").onclick = redraw(() => (offset += PAGE));
onresize = () => page.draw();
onhashchange = document.onvisibilitychange = () => page.refresh();

for (;;) {
  woken = false;
  try {
    await update();
    $("offline").hidden = true;
  } catch (error) {
    if (error.status === 401) {
      if (!$("dialog").open) signIn();
    } else {
      const why = error instanceof Refusal ? error.message : "The server does not answer.";
      $("offline").textContent = `${why} What you see may be out of date. Trying again…`;
      $("offline").hidden = false;
      console.warn(error);
    }
  }
  if (!woken) {
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, document.hidden ? HIDDEN_MS : VISIBLE_MS);
    });
  }
}
