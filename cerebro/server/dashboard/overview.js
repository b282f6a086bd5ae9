// The list of searches, and the head of the one that is open.

import { searchButtons } from "./actions.js";
import { $, arrange, badge, bar, html, show } from "./dom.js";
import { count, describe, duration, score } from "./format.js";

export const linkTo = (name) => `#${new URLSearchParams({ search: name })}`;

export function drawSearches({ items, total, offset }, open) {
  const rows = arrange($("searches"), items.map((search) => search.name), (name) =>
    html("li", {}, html("a", { href: linkTo(name), title: name })),
  );
  items.forEach(({ name, status, metric, best_score, progress }, index) => {
    const link = rows[index].firstChild;
    link.toggleAttribute("aria-current", name === open);
    const fraction = ["running", "paused"].includes(status) && progress.fraction.toFixed(2);
    const ended = best_score == null ? "" : `${metric.replace(/^val_/, "")} ${score(best_score)}`;
    const best = fraction ? `${Math.round(100 * fraction)}%` : ended;
    show(link, [status, best, fraction], () => [
      html("b", {}, name),
      html("span", { class: "note" }, badge(status), html("span", {}, best)),
      fraction && bar(fraction),
    ]);
  });
  $("pages").hidden = items.length === total;
  $("range").textContent = `${offset + 1}–${offset + items.length} of ${count(total)}`;
  $("newer").disabled = offset === 0;
  $("older").disabled = offset + items.length >= total;
}

export function drawHead(page) {
  const { name, status, error, progress, comparable, best_trial } = page.search;
  const percent = `${Math.floor(100 * progress.fraction)}%`;
  document.title = `${status === "running" ? percent : status} · ${name} · Cerebro`;
  show($("name"), name, () => name);
  show($("status"), status, () => badge(status));
  show($("search-error"), error, () => error);
  $("search-error").hidden = !error;
  $("incomparable").hidden = comparable;
  const facts = [name, status, error, best_trial, page.trials.length > 0];
  show($("search-actions"), [facts, page.trials[page.search.best_trial]?.fold_scores], () => searchButtons(page));

  const leader = page.leader;
  const counts = Object.entries(progress.trials).map(([each, number]) => `${count(number)} ${each}`);
  const timed = status === "running" && progress.fraction > 0.03;
  const left = timed && progress.elapsed_s * (1 / progress.fraction - 1);
  const began = page.search.created_at && new Date(1000 * page.search.created_at).toLocaleString();
  const figures = [
    [
      `${leader && leader.id === best_trial ? "Best" : "Leading"} ${page.search.metric ?? "score"}`,
      score(leader?.score),
      leader ? `Trial ${leader.id}: ${describe(leader.params)}` : "No epoch has ended",
    ],
    ["Trials", count(page.trials.length), counts.sort().join(", ")],
    ["Epochs", count(progress.epochs), progress.fraction < 1 && `of about ${count(progress.planned_epochs)}`],
    ["Time", progress.elapsed_s ? duration(progress.elapsed_s) : "–", left ? `about ${duration(left)} to go` : began && `created ${began}`],
  ];
  show($("figures"), figures, () =>
    figures.map(([term, value, note]) =>
      html("div", {}, html("dt", {}, term), html("dd", {}, html("b", {}, value), html("span", { class: "note" }, note))),
    ),
  );
}
