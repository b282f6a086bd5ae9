// The buttons that steer a search or a trial.

import { download, pathOf, post } from "./api.js";
import { ask } from "./dialog.js";
import { $, html, toast } from "./dom.js";

const ENDED = ["completed", "stopped", "failed"];

function button(label, act) {
  async function onclick(event) {
    event.stopPropagation();
    element.disabled = true;
    try {
      await act();
    } catch (refusal) {
      toast(refusal.message);
    }
    element.disabled = false;
  }
  const element = html("button", { onclick }, label);
  return element;
}

async function send(page, path, body) {
  const reply = await post(pathOf(page.search.name) + path, body);
  page.refresh();
  return reply;
}

// A form is about the search that was open when it was asked for.
addEventListener("hashchange", () => $("dialog").close());

function save(page, trial, query = "") {
  return download(`${pathOf(page.search.name)}/trials/${trial}/model${query}`);
}

// A cross-validated trial has a model for each fold.
function downloads(page, trial) {
  const ofFold = (_, fold) => button(`Download fold ${fold}`, () => save(page, trial.id, `?fold=${fold}`));
  return trial.fold_scores?.map(ofFold) ?? button("Download", () => save(page, trial.id));
}

export function searchButtons(page) {
  const { status, steerable, best_trial, error, progress } = page.search;
  const hasOneModel = best_trial != null && !page.trials[best_trial]?.fold_scores;
  const model = hasOneModel && button(`Download trial ${best_trial}`, () => save(page, best_trial));
  if (!steerable) return [html("span", { class: "note" }, "Run outside the server"), model];
  const cancel = () =>
    ask({
      title: "Cancel this search?",
      words: "Each trial keeps its last whole epoch, and the searcher starts no more.",
      verb: "Cancel search",
      submit: () => send(page, "/stop"),
    });
  const brokenOff = error && progress.fraction < 1;
  return [
    page.trials.length > 0 && button("Add trial", () => newTrial(page, null)),
    ["running", "queued"].includes(status) && button("Pause", () => send(page, "/pause")),
    (status === "paused" || brokenOff) && button("Resume", () => send(page, "/resume")),
    !ENDED.includes(status) && button("Cancel search", cancel),
    model,
  ];
}

export function trialButtons(page, trial, withModel = false) {
  const model = withModel && trial.has_model && downloads(page, trial);
  if (!page.search.steerable) return [model];
  const live = !ENDED.includes(trial.status);
  const simple = (label) => button(label, () => send(page, `/trials/${trial.id}/${label.toLowerCase()}`));
  return [
    trial.held ? simple("Resume") : live && trial.status !== "paused" && simple("Pause"),
    live && simple("Stop"),
    trial.status !== "failed" && button("Extend", () => extend(page, trial)),
    button("Clone", () => newTrial(page, trial.id)),
    model,
  ];
}

function extend(page, trial) {
  const epochs = html("input", { type: "number", min: 1, value: 5, required: true });
  ask({
    title: `Extend trial ${trial.id}`,
    words: "It goes on from where it is, with its optimizer's state.",
    fields: [["More epochs", epochs]],
    verb: "Extend",
    submit: () => send(page, `/trials/${trial.id}/extend`, { epochs: epochs.valueAsNumber }),
  });
}

// With no `source`, the trial is added, and the selected one only suggests its values.
function newTrial(page, source) {
  const like = page.trials[source ?? page.selected] ?? page.trials[0];
  const inputs = Object.entries(like.params).map(([name, value]) => {
    const text = spelt(value);
    return [name, html("input", source == null ? { placeholder: text } : { value: text })];
  });
  const trained = like.epochs > 0 && like.status !== "failed";
  const weights = html("input", { type: "checkbox", checked: trained, disabled: !trained });
  const epochs = html("input", { type: "number", min: 1, placeholder: "the search's own" });

  async function submit() {
    const changed = inputs.filter(([, input]) => input.value !== input.defaultValue);
    const body = {
      params: Object.fromEntries(changed.map(([name, input]) => [name, parsed(input.value)])),
      epochs: epochs.value ? epochs.valueAsNumber : null,
    };
    const made = await (source == null
      ? send(page, "/trials", body)
      : send(page, `/trials/${source}/clone`, { ...body, weights: weights.checked }));
    page.select(made.id);
    toast(`Trial ${made.id} was created.`);
  }

  ask({
    title: source == null ? "Add a trial" : `Clone trial ${source}`,
    words: source == null ? "What you leave empty is drawn from the space." : "Change any parameter.",
    fields: [...inputs, ["Epochs to train", epochs], ...(source == null ? [] : [["Keep its weights", weights]])],
    verb: source == null ? "Add" : "Clone",
    submit,
  });
}

// JSON, except that text needs no quotes where it could be nothing else.
function parsed(text) {
  if (text.trim() && Number.isFinite(Number(text))) return Number(text);
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

const spelt = (value) =>
  typeof value === "string" && parsed(value) === value ? value : JSON.stringify(value);
