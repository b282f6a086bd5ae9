// Learning curves.

import { $, colourOf, html, show, svg, tipped } from "./dom.js";
import { count, describe, score, short, ticks } from "./format.js";
import { listed } from "./table.js";

const MOST = 40;
const HEIGHT = 280;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 14, 8, 24];

let chosenMetric = null;

export const chooseMetric = (name) => (chosenMetric = name);

// The selected trial, some that are running, and the head of the table.
export function plotted(page) {
  const trials = listed(page);
  const running = trials.filter((trial) => trial.status === "running").slice(0, MOST / 2);
  const ids = [page.selected, ...[...running, ...trials].map((trial) => trial.id)];
  return [...new Set(ids)].filter((id) => page.trials[id]).slice(0, MOST);
}

export function drawCurves(page) {
  const ids = plotted(page).filter((id) => page.histories[id]);
  const numeric = (id) =>
    Object.keys(page.histories[id]).filter((name) => page.histories[id][name].some(Number.isFinite));
  const metrics = [...new Set([page.search.metric ?? [], ...ids.map(numeric)].flat())].sort();
  const metric = metrics.includes(chosenMetric) ? chosenMetric : page.search.metric;
  show($("metric"), [metrics, metric], () =>
    metrics.map((name) => html("option", { value: name, selected: name === metric }, name)),
  );
  const total = page.trials.length;
  $("curves-note").textContent = ids.length < total ? `${ids.length} of ${count(total)}, as in the table` : "";

  const log = $("log").checked;
  const lines = ids.reverse().map((id) => ({
    id,
    points: (page.histories[id][metric] ?? [])
      .map((value, index) => [index + 1, value])
      .filter(([, value]) => Number.isFinite(value) && !(log && value <= 0)),
  })).filter(({ points }) => points.length);
  const width = $("curves").clientWidth;
  $("curves").setAttribute("height", HEIGHT);
  show($("curves"), [page.search.name, lines, width, log, page.selected], () =>
    lines.length
      ? chart(page, lines, metric, width, log)
      : svg("text", { x: width / 2, y: HEIGHT / 2, "text-anchor": "middle" }, "Nothing to plot yet."),
  );
}

function chart(page, lines, metric, width, log) {
  const scaled = log ? Math.log10 : (value) => value;
  let [low, high, epochs] = [Infinity, -Infinity, 2];
  for (const [epoch, value] of lines.flatMap(({ points }) => points)) {
    [low, high] = [Math.min(low, scaled(value)), Math.max(high, scaled(value))];
    epochs = Math.max(epochs, epoch);
  }
  const margin = Math.max((high - low) * 0.04, Math.abs(high) * 1e-3) || 0.5;
  [low, high] = [low - margin, high + margin];
  const perEpoch = (width - LEFT - RIGHT) / (epochs - 1);
  const x = (epoch) => LEFT + (epoch - 1) * perEpoch;
  const y = (level) => TOP + ((high - level) / (high - low)) * (HEIGHT - TOP - BOTTOM);

  const levels = ticks(low, high, 6).map((level) => [
    svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
    svg("text", { x: LEFT - 7, y: y(level) + 4, "text-anchor": "end" }, short(log ? Number((10 ** level).toPrecision(3)) : level)),
  ]);
  const marks = ticks(1, epochs, width / 90, 1).map((epoch, n) =>
    svg("text", { x: x(epoch), y: HEIGHT - 5, "text-anchor": "middle" }, n ? epoch : `epoch ${epoch}`),
  );
  const curves = lines.map(({ id, points }) => {
    const places = points.map(([epoch, value]) => [x(epoch), y(scaled(value))]);
    const d = `M${places.join("L")}`;

    function words(event) {
      const near = 1 + (event.clientX - $("curves").getBoundingClientRect().left - LEFT) / perEpoch;
      const [epoch, value] = points.find(([each]) => each >= near - 0.5) ?? points.at(-1);
      return `Trial ${id}, epoch ${epoch}: ${metric} ${score(value)}\n${describe(page.trials[id].params)}`;
    }

    return svg(
      "g",
      { class: id === page.selected ? "curve selected" : "curve", "data-trial": id, onclick: () => page.select(id), ...tipped(words) },
      svg("path", { class: "target", d }),
      svg("path", { class: "line", d, stroke: colourOf(id) }),
      svg("circle", { cx: places.at(-1)[0], cy: places.at(-1)[1], r: 3, fill: colourOf(id) }),
    );
  });
  return [levels.flat(), marks, curves];
}
