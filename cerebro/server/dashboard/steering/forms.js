// The forms: what each asks, and what it sends.

import { counted, describe, exact, score } from "../format.js";
import { linkTo, open } from "../state/address.js";
import { get, getText, offerToken, pathOf, post } from "../state/api.js";
import { hasTrained, isDiscarded } from "../state/fields.js";
import { store } from "../state/store.js";
import { h } from "../vendor/preact.mjs";
import { ask } from "./dialog.js";
import { toast } from "./toast.js";
import { parseExactly, valueOf } from "./values.js";

const MOST_SUGGESTIONS = 12;

export const trialPath = ({ search }, trial) => `${pathOf(search.name)}/trials/${trial.id}`;

// Says what was done to a trial, and what it waits for if its search stands still.
export async function announce({ search }, trial, done) {
  const { status } = await get(pathOf(search.name));
  const words = [`Trial ${trial.id} was ${done}.`];
  if (status === "paused" || status === "failed")
    words.push(`The whole search is ${status}, so it trains once you resume that.`);
  toast(words.join(" "));
}

// It opens above any other form, which stays as it is.
export function signIn() {
  if (document.querySelector("dialog [name=token]")) return;
  ask({
    title: "Sign in",
    words: "The server printed its token when it started, unless CEREBRO_TOKEN set it.",
    fields: [
      [
        "Token",
        h("input", {
          name: "token",
          type: "password",
          required: true,
          autocomplete: "current-password",
        }),
      ],
    ],
    verb: "Sign in",
    cancellable: false,
    async submit(values) {
      offerToken(values.get("token"));
      await get("?limit=1").catch((error) => {
        throw error.status === 401 ? new Error("That is not this server's token.") : error;
      });
    },
  });
}

export function cancelSearch({ search }) {
  ask({
    title: `Cancel the search “${search.name}”?`,
    words:
      "Each trial keeps its last whole epoch, and the searcher starts no more. This cannot be undone.",
    verb: "Cancel search",
    final: true,
    submit: (_, options) => post(`${pathOf(search.name)}/stop`, null, options),
  });
}

export function stopTrial(page, trial) {
  const scores = trial.score == null ? "" : `, and scores ${score(trial.score)}`;
  ask({
    title: `Stop trial ${trial.id}?`,
    words: [
      h("b", {}, describe(trial, page.fields.varying)),
      `It has had ${counted(trial.epochs, "epoch")}${scores}. `,
      "It will keep its last whole epoch, and the searcher will give it no more.",
    ],
    verb: `Stop trial ${trial.id}`,
    final: true,
    submit: (_, options) => post(`${trialPath(page, trial)}/stop`, null, options),
  });
}

export function extendTrial(page, trial) {
  ask({
    title: `Extend trial ${trial.id}`,
    words: "It goes on from where it is, with its optimizer's state.",
    fields: [
      [
        "More epochs",
        h("input", { name: "epochs", type: "number", min: 1, defaultValue: 5, required: true }),
      ],
    ],
    verb: "Extend",
    async submit(values, options) {
      const body = { epochs: Number(values.get("epochs")) };
      await post(`${trialPath(page, trial)}/extend`, body, options);
      await announce(page, trial, "extended");
    },
  });
}

export function addTrial(page) {
  const path = `${pathOf(page.search.name)}/trials`;
  const form = {
    title: "Add a trial",
    words: "What you leave empty is drawn from the space.",
    verb: "Add",
  };
  askForTrial(page, form, {}, [], (body, _, options) => post(path, body, options));
}

export function cloneTrial(page, trial) {
  const hasWeights = hasTrained(trial) && !isDiscarded(page, trial);
  const weights = h("input", {
    name: "weights",
    type: "checkbox",
    defaultChecked: hasWeights,
    disabled: !hasWeights,
  });
  const form = { title: `Clone trial ${trial.id}`, words: "Change any parameter.", verb: "Clone" };
  askForTrial(page, form, trial.params, [["Keep its weights", weights]], (body, values, options) =>
    post(`${trialPath(page, trial)}/clone`, { ...body, weights: values.has("weights") }, options),
  );
}

// A form with a field for each parameter that any trial has. Only those that are changed are sent.
function askForTrial(page, form, params, moreFields, send) {
  const given = new Map(Object.entries(params));
  const byName = Map.groupBy(
    page.trials.flatMap((trial) => Object.entries(trial.params)),
    ([name]) => name,
  );
  const inputs = [...byName].map(([name, entries], n) => ({
    name,
    id: `param-${n}`,
    known: entries.map(([, value]) => value),
    initial: exact(given.get(name)).replace(/[\r\n]/g, ""), // as an input would have it
  }));
  const epochs = h("input", {
    name: "epochs",
    type: "number",
    min: 1,
    placeholder: "the search's own",
  });

  async function submit(values, options) {
    const changed = inputs.filter(
      ({ id, initial }) => values.get(id).trim() && values.get(id) !== initial,
    );
    const body = {
      params: Object.fromEntries(
        changed.map(({ id, name, known }) => [name, valueOf(values.get(id), name, known)]),
      ),
      epochs: Number(values.get("epochs")) || null,
    };
    const made = await send(body, values, options);
    open(made.id);
    await announce(page, made, "created");
  }

  ask({
    ...form,
    submit,
    fields: [...inputs.map(paramField), ["Epochs to train", epochs], ...moreFields],
  });
}

function paramField({ name, id, known, initial }) {
  const texts = [...new Set(known.map(exact))].slice(0, MOST_SUGGESTIONS);
  const input = h("input", {
    name: id,
    list: id,
    defaultValue: initial,
    placeholder: `such as ${texts[0]}`,
    autocomplete: "off",
  });
  return [
    name,
    [
      input,
      h(
        "datalist",
        { id },
        texts.map((value) => h("option", { value })),
      ),
    ],
  ];
}

// The next of "name-again-1", "name-again-2" and so on that no listed search has.
function freeNameAfter(name) {
  const next = name.replace(/(?:-again-(\d+))?$/, (_, n = 0) => `-again-${Number(n) + 1}`);
  return store.searches?.items.some((search) => search.name === next) ? freeNameAfter(next) : next;
}

// Submits the search's job as a new search, once the user has edited it.
export async function runAgain({ search }) {
  const job = parseExactly(await getText(`${pathOf(search.name)}/job`), "The job");
  delete job.search.overwrite; // it was meant for another search than the one that is named now
  const name = search.progress.epochs ? freeNameAfter(search.name) : search.name;
  const text = JSON.stringify({ ...job, name }, null, 2);
  ask({
    title: `Run “${search.name}” again`,
    words: "This submits a new search, which reads the builder and the data as they are now.",
    fields: [
      ["Job", h("textarea", { name: "job", rows: 16, spellcheck: false, defaultValue: text })],
    ],
    verb: "Submit",
    async submit(values, options) {
      const submitted = await post("", parseExactly(values.get("job"), "The job"), options);
      location.hash = linkTo(submitted.name);
    },
  });
}
