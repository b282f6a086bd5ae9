// Which buttons a search or a trial has.

import { clipped } from "../format.js";
import { download, get, pathOf, post } from "../state/api.js";
import { isDiscarded } from "../state/fields.js";
import { refresh } from "../state/polling.js";
import { Component, h } from "../vendor/preact.mjs";
import {
  addTrial,
  announce,
  cancelSearch,
  cloneTrial,
  extendTrial,
  runAgain,
  stopTrial,
  trialPath,
} from "./forms.js";
import { toast } from "./toast.js";

const ENDED = ["completed", "stopped", "failed"];
const WATCHED_S = 120;

// A button that shows when `act` is under way. It is never `disabled`, which would drop the focus.
class Action extends Component {
  onClick = async (event) => {
    if (this.state.busy || event.detail > 1) return; // a double click acts once
    this.setState({ busy: true });
    try {
      await this.props.act();
    } catch (failure) {
      toast(failure.message);
    }
    this.setState({ busy: false });
  };

  render({ text, label }, { busy }) {
    return h(
      "button",
      {
        onClick: this.onClick,
        "aria-label": label,
        "aria-disabled": busy,
        class: busy ? "busy" : "",
      },
      text,
    );
  }
}

const action = (key, text, act, label) => h(Action, { key, text, act, label });

const posting = (path) => () => post(path).finally(refresh);

// If the cause of its error remains, the page soon looks as it did before, so a toast says why.
async function resumeSearch({ name, error, progress }) {
  await posting(`${pathOf(name)}/resume`)();
  if (!error) return;
  toast("Trying again…");
  (async () => {
    for (let second = 0; second < WATCHED_S; second++) {
      const now = await get(pathOf(name));
      if (now.error) return toast(`“${name}” has failed again: ${clipped(now.error, 300)}`);
      if (now.progress.epochs > progress.epochs || ENDED.includes(now.status)) return;
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  })().catch((failure) => toast(failure.message));
}

async function resumeTrial(page, trial) {
  await posting(`${trialPath(page, trial)}/resume`)();
  await announce(page, trial, "resumed");
}

// Whether it is paused, or an error broke it off before its end.
export const canResume = ({ status, error, progress }) =>
  status === "paused" || (Boolean(error) && progress.fraction < 1);

export function searchButtons(page) {
  const { search, trials } = page;
  if (!search.steerable)
    return h("span", { class: "note" }, "Run outside the server, so it cannot be steered here");
  const [path, ended] = [pathOf(search.name), ENDED.includes(search.status)];
  return [
    trials.length > 0 && action("add", "Add trial", () => addTrial(page)),
    canResume(search)
      ? action("pause", "Resume", () => resumeSearch(search))
      : !ended && action("pause", "Pause", posting(`${path}/pause`)),
    (!ended || (canResume(search) && trials.length > 0)) &&
      action("cancel", "Cancel search", () => cancelSearch(page)),
    ended && action("again", "Run again", () => runAgain(page)),
  ];
}

export function trialButtons(page, trial) {
  if (!page.search.steerable) return null;
  const [path, live] = [trialPath(page, trial), !ENDED.includes(trial.status)];
  const canExtend = trial.status !== "failed" && !isDiscarded(page, trial);
  const button = (key, text, act) => action(key, text, act, `${text} trial ${trial.id}`);
  return [
    trial.held
      ? button("pause", "Resume", () => resumeTrial(page, trial))
      : live && trial.status !== "paused" && button("pause", "Pause", posting(`${path}/pause`)),
    live && button("stop", "Stop", () => stopTrial(page, trial)),
    canExtend && button("extend", "Extend", () => extendTrial(page, trial)),
    button("clone", "Clone", () => cloneTrial(page, trial)),
  ];
}

// The button for a trial's model. It is `brief` where a heading already names the trial.
export function modelButton(page, trial, { brief = false } = {}) {
  const label = `Download trial ${trial.id}`;
  const act = () => download(`${trialPath(page, trial)}/model`);
  return action("model", brief ? "Download" : label, act, label);
}

// That button, and one for each fold's own model.
export function downloadButtons(page, trial) {
  if (isDiscarded(page, trial))
    return h("span", { class: "note" }, "Not among the best keep_models, so its model is gone");
  const ofFold = (_, fold) =>
    action(fold, `Download fold ${fold}`, () =>
      download(`${trialPath(page, trial)}/model?fold=${fold}`),
    );
  return trial.has_model && [modelButton(page, trial), trial.fold_scores?.map(ofFold)];
}
