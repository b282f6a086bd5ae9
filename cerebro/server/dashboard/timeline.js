// The hops on each worker.

import { $, colourOf, show, svg, tipped } from "./dom.js";
import { duration, ticks } from "./format.js";

const [LEFT, RIGHT, AXIS] = [128, 28, 20];
const HOPS_A_WORKER = 80;
const PASSES = { train: 1, validate: 0.4, rescore: 0.4 };

export function drawTimeline(page) {
  const chart = $("timeline");
  const width = chart.clientWidth;
  const workers = new Map(page.hops.map((hop) => [hop.worker, hop]).sort(([a], [b]) => a - b));
  const lane = Math.max(5, Math.min(26, 320 / workers.size));
  chart.setAttribute("height", Math.max(1, workers.size) * lane + AXIS);
  show(chart, [page.search.name, page.hops.at(-1), width, $("span").value], () =>
    workers.size
      ? lanes(page, workers, lane, width)
      : svg("text", { x: width / 2, y: lane, "text-anchor": "middle" }, "No hop has ended yet."),
  );
}

function lanes(page, workers, lane, width) {
  const end = page.hops.at(-1).end;
  const span = $("span").value;
  const recent = span === "auto" ? page.hops.slice(-HOPS_A_WORKER * workers.size) : page.hops;
  const hops = recent.filter((hop) => span === "auto" || hop.end >= end - Number(span));
  const earliest = Math.min(end - 0.01, ...hops.map((hop) => hop.start));
  const start = span === "auto" ? earliest : Math.max(earliest, end - Number(span));
  const x = (time) => LEFT + (Math.max(0, time - start) / (end - start)) * (width - LEFT - RIGHT);
  const tops = new Map([...workers.keys()].map((worker, row) => [worker, row * lane]));
  const bottom = workers.size * lane;

  const names = [...workers.values()]
    .filter((_, row) => row % Math.ceil(12 / lane) === 0)
    .map(({ worker, device, host }) =>
      svg(
        "text",
        { x: 0, y: tops.get(worker) + Math.max(9, lane / 2 + 2), ...tipped(() => `${host} ${device}`) },
        `worker ${worker} · ${device}`.slice(0, 21),
      ),
    );
  const marks = ticks(start, end, width / 130, end - start > 3 ? 1 : 0).map((time) => [
    svg("line", { class: "grid", x1: x(time), x2: x(time), y1: 0, y2: bottom }),
    svg("text", { x: x(time), y: bottom + 14, "text-anchor": "middle" }, clock(time, end - start <= 3)),
  ]);
  const bars = hops.map((hop) => {
    const [y, height] = [tops.get(hop.worker), lane * 0.8];
    const box = (from, attributes) =>
      svg("rect", { x: x(from), y, width: Math.max(0.5, x(hop.end) - x(from) - 0.5), height, ...attributes });
    const where = hop.kind in PASSES ? ` on ${hop.partition == null ? "all workers" : `partition ${hop.partition}`}` : "";
    const words = hop.kind === "lost" ? "its worker was lost" : `${hop.kind}${where}, ${duration(hop.end - hop.start)}`;
    const work = hop.kind in PASSES && box(hop.end - hop.seconds, { fill: colourOf(hop.trial), opacity: PASSES[hop.kind] });
    return svg(
      "g",
      { class: "hop", onclick: () => page.select(hop.trial), ...tipped(() => `Trial ${hop.trial}: ${words}`) },
      box(hop.start, { class: hop.kind === "lost" ? "lost" : "overhead" }),
      work,
    );
  });
  return [names, marks.flat(), bars];
}

const clock = (time, fine) =>
  new Date(1000 * time).toLocaleTimeString("en-GB", {
    hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: fine ? 2 : undefined,
  });
