// The open search's name, buttons and main figures.

import { count, counted, describe, duration, percent, score } from "../format.js";
import { hasEnded, standing } from "../state/fields.js";
import { canResume, modelButton, searchButtons } from "../steering/buttons.js";
import { h } from "../vendor/preact.mjs";
import { badge } from "./parts.js";

const MOST_WINNERS = 6;

export function head(page) {
  const { name, status, error, comparable } = page.search;
  return [
    h(
      "header",
      { class: "title" },
      h("h1", {}, name),
      h("span", { id: "status" }, badge(status)),
      h("div", { class: "actions" }, searchButtons(page)),
    ),
    error &&
      h(
        "div",
        { id: "failure", class: "error" },
        h("pre", { tabIndex: 0 }, error),
        h("p", {}, remedy(page.search)),
      ),
    !comparable &&
      h(
        "p",
        { class: "notice" },
        "Trials were validated on different rows, so each set of rows has its own best.",
      ),
    h(
      "dl",
      { id: "figures" },
      comparable ? [leader(page), model(page)] : winners(page),
      trials(page),
      progress(page),
    ),
  ];
}

function remedy(search) {
  if (!search.steerable) return "Mend the cause, and run it again from where you started it.";
  const again = "“Run again” lets you edit the job, and reads the builder and the data afresh.";
  return canResume(search)
    ? `“Resume” tries the same job from where it broke off. ${again}`
    : again;
}

const figure = (id, term, value, words) =>
  h(
    "div",
    { id },
    h("dt", {}, term),
    h("dd", {}, h("b", {}, value), h("span", { class: "note", title: words }, words)),
  );

function leader({ search, leader, fields }) {
  const term = `${leader && leader.id === search.best_trial ? "Best" : "Leading"} ${fields.metrics[0].name}`;
  const words = leader
    ? `Trial ${leader.id}: ${describe(leader, fields.varying)}`
    : "No trial has a score yet";
  return figure("leader", term, score(leader?.score), words);
}

const after = (trial) => `, after ${counted(trial.best_epoch ?? trial.epochs, "epoch")}`;

// Only a trial that has ended has a model, so this may be far behind the leader.
function model(page) {
  const { search, leader, trials } = page;
  const best = trials[search.best_trial];
  if (!best)
    return figure("model", "Best stored model", "–", "A trial stores its model when it ends");
  const ahead = leader && leader.score !== search.best_score && leader.id !== best.id;
  const words = ahead
    ? `Scores ${score(search.best_score)}. Trial ${leader.id} leads, but has no model until it ends.`
    : `Scores ${score(search.best_score)}${hasEnded(best) ? after(best) : ", and is being extended"}`;
  return figure(
    "model",
    ahead ? "Best stored model, not the leader" : "Best stored model",
    modelButton(page, best),
    words,
  );
}

function winners(page) {
  const best = Object.values(page.search.best_trials).map((id) => page.trials[id]);
  return best
    .filter(Boolean)
    .slice(0, MOST_WINNERS)
    .map((trial) =>
      figure(
        `winner-${trial.id}`,
        `Best on ${counted(trial.val_rows, "row")}`,
        score(trial.score),
        `Trial ${trial.id}: ${describe(trial, page.fields.varying)}`,
      ),
    );
}

function trials({ trials }) {
  const counts = [...Map.groupBy(trials, standing)].sort(([a], [b]) => a.localeCompare(b));
  const words = counts.map(([status, each]) => `${count(each.length)} ${status}`).join(", ");
  return figure("counts", "Trials", count(trials.length), words);
}

function progress({ search }) {
  const { epochs, planned_epochs, fraction, elapsed_s, seconds_left } = search.progress;
  const timed = seconds_left != null;
  const words = [
    epochs < planned_epochs
      ? `${percent(fraction)} of about ${counted(planned_epochs, "epoch")}`
      : counted(epochs, "epoch"),
    timed && `about ${duration(Math.max(1, seconds_left))} to go`,
    !timed && search.created_at && `created ${new Date(1000 * search.created_at).toLocaleString()}`,
  ];
  return figure(
    "progress",
    "Time",
    elapsed_s ? duration(elapsed_s) : "–",
    words.filter(Boolean).join(", "),
  );
}
