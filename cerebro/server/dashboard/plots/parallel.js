// Parallel coordinates: a line for each trial, through its parameters to its result.
//
// Chart.js lays out the axes. The lines are painted here, since thousands of datasets would be
// slow.

import { abridged, counted, describe, nameLines } from "../format.js";
import { go, pick } from "../state/address.js";
import { ranked } from "../state/fields.js";
import { withTerms } from "../state/filter.js";
import { Component, h } from "../vendor/preact.mjs";
import { card, note, scroller } from "../views/parts.js";
import { axesOf } from "./axes.js";
import { Plot, axis, placeholder, themed } from "./plot.js";

const AXIS_WIDTH = 96;
const LACKING_BELOW = 18; // a trial that lacks a value passes this far under the axis
const REACH = 8; // how near the pointer must be to a line, and how far it must move to drag

export class Parallel extends Component {
  // What was last painted: { chart, axes, xs, lines }, with a line as { trial, ys }.
  painted = null;

  configure = (page) => {
    const axes = axesOf(page);
    const lines = {
      id: "lines",
      beforeDatasetsDraw: (chart, _, { paint }) => paint(chart),
      descriptors: { _scriptable: false },
    };
    const titles = axes.map(({ field }) => nameLines(field.name));
    const cuts = abridged(titles.flat(), 13);
    const paint = (chart) => (this.painted = paintLines(chart, page, axes));
    return {
      type: "line",
      data: {
        labels: titles.map((title) => title.map((line) => cuts.get(line))),
        datasets: [],
      },
      options: {
        events: [],
        layout: { padding: { bottom: LACKING_BELOW + 8 } },
        scales: scalesOf(axes),
        plugins: { lines: { paint } },
      },
      plugins: [lines],
    };
  };

  onPointerDown = (event) => {
    if (!this.painted || event.button) return;
    const { xs } = this.painted;
    const index = xs.findIndex((x) => Math.abs(x - event.offsetX) < AXIS_WIDTH / 3);
    event.target.setPointerCapture(event.pointerId);
    this.setState({ drag: { index, from: event.offsetY, to: event.offsetY } });
  };

  onPointerMove = ({ offsetX, offsetY }) => {
    const { drag } = this.state;
    this.setState(
      drag
        ? { drag: { ...drag, to: offsetY }, near: null }
        : { near: this.lineAt(offsetX, offsetY) },
    );
  };

  onPointerUp = ({ offsetX, offsetY }) => {
    const { drag } = this.state;
    this.leave();
    if (!drag) return;
    if (Math.abs(offsetY - drag.from) < REACH) {
      const line = this.lineAt(offsetX, offsetY);
      if (line) pick(line.trial.id);
    } else if (drag.index >= 0) {
      const [{ field, terms }, scale] = [
        this.painted.axes[drag.index],
        this.painted.chart.scales[`y${drag.index}`],
      ];
      const [low, high] = [drag.from, offsetY]
        .map((y) => scale.getValueForPixel(y))
        .sort((a, b) => a - b);
      go({
        filter: withTerms(this.props.page.address.filter, field, terms(low, high)),
        page: null,
      });
    }
  };

  leave = () => this.setState({ drag: null, near: null });

  lineAt(x, y) {
    const { xs = [], lines } = this.painted ?? {};
    const left = xs.findLastIndex((each) => each <= x);
    if (left < 0 || left === xs.length - 1) return null;
    const along = (x - xs[left]) / (xs[left + 1] - xs[left]);
    const distance = ({ ys }) => Math.abs(ys[left] + along * (ys[left + 1] - ys[left]) - y);
    const nearest = lines.reduce(
      (best, line) => (distance(line) <= distance(best) ? line : best),
      lines[0],
    );
    return nearest && distance(nearest) <= REACH ? nearest : null;
  }

  // The line under the pointer and the stretch being dragged, which change without a new painting.
  overlay({ near, drag }) {
    const xs = this.painted?.xs;
    return h(
      "svg",
      { "aria-hidden": true },
      near && h("polyline", { points: near.ys.map((y, n) => `${xs[n]},${y}`).join(" ") }),
      drag?.index >= 0 &&
        h("rect", {
          x: xs[drag.index] - 8,
          width: 16,
          y: Math.min(drag.from, drag.to),
          height: Math.abs(drag.to - drag.from),
        }),
    );
  }

  render({ page }, state) {
    const { fields, metric, trials, listed, address } = page;
    const names = [...fields.varying, metric];
    const label = `${counted(listed.length, "trial")} across ${names.map(({ name }) => name).join(", ")}. The table has their values.`;
    const { configure, onPointerDown, onPointerMove, onPointerUp, leave } = this;
    const area = {
      class: "parallel",
      style: { minWidth: `${AXIS_WIDTH * names.length}px` },
      onPointerDown,
      onPointerMove,
      onPointerUp,
      onPointerLeave: leave,
    };
    const hint = address.filter
      ? `Filter: ${address.filter}`
      : "Drag along an axis to filter. Click a line to open its trial.";
    return card(
      "parallel",
      "Parallel coordinates",
      [
        note("The stronger the line, the better the trial."),
        address.filter &&
          h(
            "button",
            { class: "small", onClick: () => go({ filter: null, page: null }) },
            "Clear filter",
          ),
      ],
      fields.varying.length && trials.length > 1
        ? [
            scroller(
              "Parallel coordinates",
              h("div", area, h(Plot, { page, configure, label }), this.overlay(state)),
            ),
            h(
              "p",
              { class: "note readout" },
              state.near
                ? `Trial ${state.near.trial.id}: ${describe(state.near.trial, names)}`
                : hint,
            ),
          ]
        : placeholder("They need trials that differ in their parameters."),
    );
  }
}

function scalesOf(axes) {
  const text = { color: themed("text"), textStrokeColor: themed("card"), textStrokeWidth: 4, z: 1 };
  const upright = ({ scale }, n) => [
    `y${n}`,
    {
      ...axis({
        ...scale,
        ticks: {
          maxTicksLimit: 7,
          includeBounds: false,
          labelOffset: -1,
          padding: 5,
          ...text,
          ...scale.ticks,
        },
        grid: { drawOnChartArea: false, drawTicks: false },
      }),
      axis: "y",
      position: { x: n },
      border: { color: themed("soft"), z: 1 },
    },
  ];
  const titles = { autoSkip: false, padding: 10, font: { weight: "bold" }, color: themed("text") };
  return {
    x: axis({ position: "top", offset: true, grid: { display: false }, ticks: titles }),
    y: { display: false },
    ...Object.fromEntries(axes.map(upright)),
  };
}

// The worst trials are painted first, and those that the filter leaves out are only a shadow.
function paintLines(chart, page, axes) {
  const { ctx, scales } = chart;
  const xs = axes.map((_, n) => scales.x.getPixelForValue(n));
  const lackingY = chart.chartArea.bottom + LACKING_BELOW;
  const yOf = (place, n) =>
    place === undefined ? lackingY : scales[`y${n}`].getPixelForValue(place);
  const lineOf = (trial) => ({ trial, ys: axes.map(({ placeOf }, n) => yOf(placeOf(trial), n)) });

  function stroke({ ys }, strokeStyle, globalAlpha, lineWidth) {
    Object.assign(ctx, { strokeStyle, globalAlpha, lineWidth }).beginPath();
    ys.forEach((y, n) => ctx.lineTo(xs[n], y));
    ctx.stroke();
  }

  const [neutral, accent] = ["neutral", "accent"].map(themed);
  const listed = new Set(page.listed);
  const lines = ranked(page.listed, page.metric, page.mode).reverse().map(lineOf);
  const thinning = (count) => Math.min(1, Math.sqrt(30 / count));
  ctx.save();
  for (const trial of page.trials)
    if (!listed.has(trial)) stroke(lineOf(trial), neutral, 0.12 * thinning(page.trials.length), 1);
  lines.forEach((line, rank) => {
    const isRanked = page.mode && page.metric.of(line.trial) !== undefined;
    const share = isRanked ? (rank + 1) / lines.length : 0;
    const merit = share ** (3 / thinning(lines.length));
    const strength =
      (page.selected.length ? 0.4 : 1) * (merit + (1 - merit) * 0.4 * thinning(lines.length));
    stroke(line, merit > 0.2 ? accent : neutral, strength, merit > 0.5 ? 1.6 : 1);
  });
  for (const trial of page.selected) stroke(lineOf(trial), page.marks.get(trial.id).colour, 1, 3);
  Object.assign(ctx, {
    globalAlpha: 1,
    fillStyle: themed("soft"),
    font: "italic 12px system-ui",
    textAlign: "right",
  });
  axes.forEach(({ lacking }, n) => lacking && ctx.fillText("none", xs[n] - 4, lackingY + 4));
  ctx.restore();
  return { chart, axes, xs, lines };
}
