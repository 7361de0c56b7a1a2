// The grid: a row for each task, and a column for each run.

import { dagLink } from "./api.js";
import { h } from "./dom.js";
import { inAll, mark, now, number, span, stamp, stateName } from "./format.js";
import { pageLink } from "./list.js";
import { inWords } from "./summary.js";
import { findBox, foldButton, rowLabel, summaryOf, tasksIn, visibleMembers } from "./tree.js";
import { empty } from "./widgets.js";

/**
 * @import {Route} from "./api.js"
 * @import {Scene} from "./dag.js"
 * @import {Member} from "./tree.js"
 */

/** @type {Record<string, number[] | undefined>} */
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export const runsPerPage = () => (innerWidth > 1600 ? 40 : 25);

/** Cells are not tab stops, since there are thousands. The arrow keys move between them. @param {KeyboardEvent & {target: Element}} event */
function onkeydown(event) {
  const cell = event.target.closest("td") ?? event.target.closest("th"), row = cell?.closest("tr"), step = STEPS[event.key];
  if (!cell || !row || !step) return;
  event.preventDefault();
  for (let far = 1; ; far++) {
    const next = row.closest("table")?.rows[row.rowIndex + far * step[0]]?.cells[cell.cellIndex + far * step[1]];
    const target = next?.querySelector("a") ?? next?.querySelector("button");
    if (!next || target) return target?.focus();
  }
}

/** @param {Api.Grid} history @param {Route} route */
export function historyPager({ dag_runs: runs, total_entries: total, total_entries_limit: capped, offset }, route) {
  if (offset === null) {
    // This far back, runs are not counted. The page is of those around the chosen one.
    const around = (/** @type {string} */ label, /** @type {Api.Run | undefined} */ run) => (run && run.dag_run_id !== route.run
      ? h("a.button", { href: dagLink(route.dag, run.dag_run_id, route.task, route.query) }, label) : h("button", { disabled: true }, label));
    return [around("Older", runs.at(-1)), around("Newer", runs.at(0)), pageLink("Latest", "offset", 0, true)];
  }
  // A wide DAG gets fewer runs to a page than were asked for.
  const size = offset + runs.length < total ? runs.length : Math.max(runs.length, Math.min(offset, runsPerPage()));
  return total > runs.length && [
    h("span.faint", `${number(runs.length)} of ${inAll(total, capped)} runs`),
    pageLink("Older", "offset", offset + runs.length, offset + runs.length < total),
    pageLink("Newer", "offset", Math.max(0, offset - size), offset > 0),
  ];
}

/** @param {Scene} scene */
export function grid({ dag, tree, history, route, link }) {
  const runs = history.dag_runs.toReversed();
  const seconds = (/** @type {Api.Run} */ run) => run.duration ?? (run.start_date ? Math.max(0, now() - Date.parse(run.start_date)) / 1000 : 0);
  const longest = Math.max(...runs.map(seconds), 1e-6);
  const chosen = (/** @type {Api.Run} */ run) => (run.dag_run_id === route.run ? "chosen" : "");
  const runFor = (/** @type {Member} */ member) =>
    member.isFormer ? runs.findLast((run) => Object.hasOwn(run.cells, member.id))?.dag_run_id : route.run || runs.at(-1)?.dag_run_id;
  /** @type {Set<string>} */
  const seen = new Set(runs.map((run) => run.state));

  const heads = runs.map((run, at) => {
    const label = `${run.dag_run_id}: ${run.held ? "held" : run.state}${run.duration == null ? "" : `, ${span(run.duration)}`}`;
    return h("th", { scope: "col", class: chosen(run) },
      (at > 1 || runs.length < 3) && (runs.length - 1 - at) % 5 === 0 && h("span.date", { class: at > 1 ? "" : "early" }, stamp(run.logical_date).slice(5, 16)),
      h("a.run-bar-link", { href: link(run.dag_run_id), title: label, "aria-label": label, tabindex: at === runs.length - 1 ? 0 : -1, class: `s-${run.state}` },
        h("span.bar", { style: `height:${3 + Math.round((49 * seconds(run)) / longest)}px` }), mark(run.state)));
  });

  const rows = visibleMembers(dag, tree, route).map((member) => h("tr", { class: member.id === route.declared ? "chosen" : "" },
    h("th", { scope: "row" }, rowLabel(dag, member, runs.length > 0 && link(runFor(member), member.id))),
    runs.map((run) => {
      if (member.isFormer ? !Object.hasOwn(run.cells, member.id) : !tasksIn(member, run).length) return h("td", { class: chosen(run) });
      const whole = summaryOf(member, run), isTask = member.kind === "task";
      const label = `${member.id}: ${inWords(whole)}${whole.seconds ? `, ${span(whole.seconds)}` : ""}`;
      seen.add(whole.state);
      return h("td", { class: chosen(run) }, h("a.cell", {
        href: link(run.dag_run_id, isTask ? member.id : null), class: `s-${whole.state || "none"}`, title: label, "aria-label": label, tabindex: -1,
      }, h("i.mark"), isTask && whole.several && h("small", whole.total > 999 ? `${Math.round(whole.total / 1000)}k` : whole.total)));
    }),
    h("td.rest")));

  /** @param {HTMLElement} box @param {boolean} isNew */
  function drawn(box, isNew) {
    if (isNew) box.scrollLeft = box.scrollWidth;
    const target = box.querySelector("tr.chosen .chosen a") ?? box.querySelector("thead .chosen a");
    if (box.dataset.showing !== route.address) target?.scrollIntoView({ block: "nearest", inline: "nearest" });
    box.dataset.showing = route.address;
  }

  return [
    h(".toolbar", findBox(route),
      h(".legend.grow", runs.length ? [...seen].map((state) => h("span", mark(state), stateName(state))) : `No runs yet. Trigger one${dag.is_paused ? ", or unpause the DAG" : ""}.`),
      foldButton(dag, tree), historyPager(history, route)),
    h(".scrolls", { drawn }, h("table.grid", { onkeydown },
      runs.length > 0 && h("thead", h("tr", h("th.corner", { scope: "col" }, h("span.faint", `Longest run: ${span(longest)}`)), heads, h("td.rest"))),
      h("tbody", rows)), !rows.length && route.query.find && empty("No task matches")),
  ];
}
