// What stands for one or more of a run's tasks: a cell of the grid, a box of the graph, or a row of a chart.

import { isFinished, number, stateName } from "./format.js";

/**
 * @typedef {[
 *   state: string, tries: number, start: number, end: number, instances: Record<string, number> | null,
 *   earlier: [state: string, start: number, end: number][], secondsBefore: number,
 * ]} Cell
 * @typedef {ReturnType<typeof summary>} Summary
 */

// What stands for several tasks is the first of these that any of them is in.
const URGENCY = [
  "failed", "upstream_failed", "up_for_retry", "awaiting_input", "running", "restarting", "up_for_reschedule",
  "deferred", "queued", "scheduled", "", "success", "skipped", "removed",
];
/** @type {Cell} */
const NOT_BEGUN = ["", 0, 0, 0, null, [], 0];

/** @param {string} id @param {Api.GridRun | null | undefined} run @returns {Cell} */
export const cellOf = (id, run) => (run && Object.hasOwn(run.cells, id) ? run.cells[id] : NOT_BEGUN);

/**
 * Its state, its instances by state, when its first try began and its last ended, and the seconds that it took.
 * @param {string[]} taskIds @param {Api.GridRun | null | undefined} run
 */
export function summary(taskIds, run) {
  const cells = taskIds.map((id) => cellOf(id, run));
  const isOver = Boolean(run && isFinished(run.state));
  /** @type {Record<string, number>} */
  const counts = {};
  let total = 0, done = 0, start = Infinity, end = 0;
  for (const [state, , began, ended, instances, earlier] of cells) {
    for (const [name, many] of Object.entries(instances ?? { [state]: 1 })) {
      // What a finished run has not begun, such as a task that was added later, it never will.
      if (isOver && !name) continue;
      counts[name] = (counts[name] ?? 0) + many;
      total += many;
      done += isFinished(name) ? many : 0;
    }
    start = Math.min(start, earlier[0]?.[1] || began || Infinity);
    end = Math.max(end, ended, earlier.at(-1)?.[2] ?? 0);
  }
  const several = cells.length > 1 || cells.some((cell) => cell[4]);
  const first = URGENCY.find((name) => counts[name]) ?? (cells.some((cell) => cell[0]) ? "skipped" : "");
  if (start === Infinity) start = 0;
  const [, , began, ended, , , secondsBefore] = cells[0] ?? NOT_BEGUN;
  const taken = several ? end - start : secondsBefore + (began && ended ? ended - began : 0);
  return { state: first === "" && done ? "running" : first, counts, total, done, start, end, several, seconds: start && end && done === total ? taken : null };
}

/** @param {Summary} whole */
export function inWords({ state, several, counts }) {
  if (!several) return stateName(state);
  return Object.entries(counts).map(([name, many]) => `${number(many)} ${stateName(name)}`).join(", ") || "no instances";
}

/** A few words on how several instances stand. Only those that succeeded are done. @param {Summary} whole */
export function progress(whole) {
  const { counts, total } = whole, state = ["failed", "upstream_failed"].find((name) => counts[name]) ?? (counts.skipped === total && "skipped");
  if (!total) return inWords(whole);
  if (state) return `${number(counts[state])} of ${number(total)} ${stateName(state)}`;
  return `${number(counts.success ?? 0)} of ${number(total)} done${counts.skipped ? `, ${number(counts.skipped)} skipped` : ""}`;
}
