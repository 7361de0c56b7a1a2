// The gantt chart of one run, and the charts of duration and landing times over many.

import { h } from "./dom.js";
import { isFinished, mark, now, span, stamp, stateName } from "./format.js";
import { historyPager } from "./grid.js";
import { cellOf, inWords, summary } from "./summary.js";
import { findBox, foldButton, isFound, rowLabel, summaryOf, visibleMembers } from "./tree.js";
import { empty, table } from "./widgets.js";

/**
 * @import {Scene} from "./dag.js"
 * @import {Summary} from "./summary.js"
 * @import {Member} from "./tree.js"
 */

const ROUND_SPANS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

/** Round values from 0 to at least `top`. @param {number} top */
function ticks(top) {
  const least = Math.max(top, 1e-4) / 5, unit = least > 86400 ? 86400 : 1;
  const decade = unit * 10 ** Math.floor(Math.log10(least / unit));
  const step = (least > 10 && ROUND_SPANS.find((one) => one >= least)) || decade * ([1, 2, 5].find((times) => decade * times >= least) ?? 10);
  return Array.from({ length: Math.max(1, Math.ceil(top / step)) + 1 }, (_, at) => at * step);
}

/** @param {Scene} scene */
export function gantt({ dag, tree, run, route, link }) {
  const whole = summary(Object.keys(run?.cells ?? {}), run), { start } = whole;
  if (!run || !start) return empty("Nothing has started", "A bar appears for each task as it starts.");
  const endOf = (/** @type {Summary} */ row) => Math.max(row.start, row.end, row.done === row.total || isFinished(run.state) ? 0 : now() / 1000);
  const marks = ticks(endOf(whole) - start), top = Math.max(...marks);
  const percent = (/** @type {number} */ seconds) => `${((100 * seconds) / top).toFixed(2)}%`;
  /** @param {string} kind @param {string} title @param {number} from @param {number} to */
  const bar = (kind, title, from, to) => h("span.bar", { class: kind, title, style: `left:${percent(from - start)};width:${percent(to - from)}` });

  /** @param {Member} member @param {Summary} row */
  function bars(member, row) {
    if (member.kind !== "task") return bar("group", inWords(row), row.start, endOf(row));
    const [, , began, , , earlier] = cellOf(member.id, run);
    return [
      earlier.map(([state, from, to]) => bar(`earlier s-${state}`, `An earlier try: ${stateName(state)}, ${span(to - from)}`, from, to)),
      // A task that waits for its next try still has the times of its last.
      began && began !== earlier.at(-1)?.[1] ? bar("task", inWords(row), began, Math.max(began, endOf(row))) : null,
    ];
  }

  const rows = visibleMembers(dag, tree, route).map((member) => {
    const row = summaryOf(member, run);
    return h(".gantt-row", { class: `s-${row.state || "none"}${member.id === route.declared ? " chosen" : ""}` },
      rowLabel(dag, member, link(run.dag_run_id, member.id)),
      h(".track", row.start > 0 && bars(member, row)),
      h("span.outcome", { title: inWords(row) }, mark(row.state), h("span.unseen", inWords(row)), row.start > 0 && span(row.seconds ?? endOf(row) - row.start)));
  });
  return [
    h(".toolbar", findBox(route), h("span.faint.grow", `From ${stamp(start * 1000)}. Earlier tries are drawn paler.`), foldButton(dag, tree)),
    h(".scrolls", h(".gantt", { style: `--step:${percent(marks[1])}` },
      h(".gantt-row.axis", h("span"), h(".track", marks.map((at) => h("span", { style: `left:${percent(at)}` }, span(at)))), h("span")), rows),
      !rows.length && empty("No task matches")),
  ];
}

const LINES = 6;
const LISTED = 200;
const [WIDEST, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [1100, 300, 64, 48, 14, 30];
// A line is known by the shape of its points as well as by its colour.
const SHAPES = [
  "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "m-3.5-3.5h7v7h-7z", "m0-5 5 8.5h-10z", "m0-5 5 5-5 5-5-5z", "m0 5 5-8.5h-10z",
  "m-1.5-5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5v-3h3.5z",
];

/** @param {Scene} scene @param {string} about @param {(whole: Summary, run: Api.GridRun) => number} measure */
function overRuns({ tree, history, route, link }, about, measure) {
  const runs = history.dag_runs.toReversed(), isSought = Boolean(route.query.find?.trim());
  const tasks = [...tree.members.values()].filter((member) => member.kind === "task" && (!isSought || isFound(member, route)));
  const series = tasks.flatMap(({ id }) => {
    const points = runs.flatMap((run, at) => {
      const whole = summary([id], run);
      return whole.seconds == null ? [] : [{ at, run, value: measure(whole, run), state: whole.state }];
    });
    const sorted = points.map((point) => point.value).sort((a, b) => a - b), latest = points.at(-1);
    return latest ? [{ id, points, latest, least: sorted[0], median: sorted[sorted.length >> 1], most: Math.max(...sorted) }] : [];
  }).sort((a, b) => Number(b.id === route.declared) - Number(a.id === route.declared) || b.most - a.most);
  const toolbar = h(".toolbar", findBox(route),
    h("span.faint.grow", about, series.length > LINES && ` The ${LINES} highest are drawn: choose a task to add it.`), historyPager(history, route));
  if (!series.length) return [toolbar, empty(isSought ? "No finished task matches" : "Nothing has finished yet")];

  const drawn = series.slice(0, LINES), width = Math.min(WIDEST, innerWidth);
  const marks = ticks(Math.max(...drawn.map((line) => line.most)));
  const x = (/** @type {number} */ at) => LEFT + (width - LEFT - RIGHT) * (runs.length > 1 ? at / (runs.length - 1) : 0.5);
  const y = (/** @type {number} */ value) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * Math.max(0, value)) / Math.max(...marks);
  const every = Math.ceil(runs.length / Math.floor(width / 150));
  const chart = h("svg.chart", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": about },
    marks.map((value) => [
      h("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      h("text", { x: LEFT - 10, y: y(value) + 4, "text-anchor": "end" }, span(value)),
    ]),
    runs.map((run, at) => at % every === 0 && h("text", { x: x(at), y: HEIGHT - 8, "text-anchor": "middle" }, stamp(run.logical_date).slice(5, 16))),
    drawn.map(({ id, points }, line) => h("g", { class: `line-${line}` },
      h("path.trace", { d: `M${points.map((point) => `${x(point.at)} ${y(point.value)}`).join("L")}` }),
      points.map((point) => h("path.point", {
        d: `M${x(point.at)} ${y(point.value)}${SHAPES[line]}`, onclick: () => (location.hash = link(point.run.dag_run_id, id)),
      }, h("title", `${id}: ${span(point.value)}, ${point.state}\n${point.run.dag_run_id}`))))));
  const rows = series.slice(0, LISTED).map(({ id, points, latest, least, median, most }, line) => h("tr",
    h("td.narrow", line < LINES && h("svg.key", { viewBox: "0 0 28 12", class: `line-${line}`, "aria-hidden": true },
      h("path.trace", { d: "M0 6h28" }), h("path.point", { d: `M14 6${SHAPES[line]}` }))),
    h("td.wide", h("a.name", { href: link(latest.run.dag_run_id, id) }, id)),
    [latest.value, least, median, most].map((value) => h("td", span(value))), h("td", points.length)));
  return [toolbar, h(".scrolls", h(".page", h(".card", chart), table(["Line", "Task", "Latest", "Least", "Median", "Most", "Runs"], rows)))];
}

/** @param {Scene} scene */
export const duration = (scene) => overRuns(scene, "How long each task took, with all its tries and the delays between them.", (whole) => whole.seconds ?? 0);

/** @param {Scene} scene */
export const landing = (scene) =>
  overRuns(scene, "How long after its run was due each task ended.", (whole, run) => whole.end - Date.parse(run.run_after) / 1000);
