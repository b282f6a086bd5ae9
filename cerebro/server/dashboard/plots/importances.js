// Each parameter's share in what made trials good.

import { abridged } from "../format.js";
import { h } from "../vendor/preact.mjs";
import { card, note } from "../views/parts.js";
import { Plot, axis, placeholder, themed } from "./plot.js";

const MOST_BARS = 12;
const ENOUGH_TRIALS = 50;

const sharesOf = (page) =>
  Object.entries(page.importances?.shares ?? {})
    .sort(([, a], [, b]) => b - a)
    .slice(0, MOST_BARS);

const rounded = (share) => `${Math.round(100 * share)}%`;

export function importances(page) {
  const label = sharesOf(page)
    .map(([name, share]) => `${name} ${rounded(share)}`)
    .join(", ");
  let lacking = "They need trials that differ in their parameters and scores.";
  if (!page.importances) lacking = "Working them out…";
  if (!page.mode) lacking = "Choose which way this metric is better.";
  return card(
    "importances",
    "Importances",
    note(`for ${page.metric.name}`),
    label ? h(Plot, { page, configure, label }) : placeholder(lacking),
    label && page.trials.length < ENOUGH_TRIALS && note("From so few trials, these are rough."),
  );
}

function configure(page) {
  const shares = sharesOf(page);
  const names = shares.map(([name]) => name);
  const cuts = abridged(names, 18);
  return {
    type: "bar",
    data: {
      labels: names.map((name) => cuts.get(name)),
      datasets: [
        {
          data: shares.map(([, share]) => share),
          backgroundColor: themed("accent"),
          borderRadius: 3,
          maxBarThickness: 22,
        },
      ],
    },
    options: {
      indexAxis: "y",
      scales: {
        x: axis({ min: 0, ticks: { maxTicksLimit: 5, callback: rounded } }),
        y: axis({ grid: { display: false }, ticks: { color: themed("text") } }),
      },
      plugins: {
        tooltip: {
          callbacks: {
            title: ([bar]) => shares[bar.dataIndex][0],
            label: ({ raw }) => rounded(raw),
          },
        },
      },
    },
  };
}
