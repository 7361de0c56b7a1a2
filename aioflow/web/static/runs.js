// The list of runs, of all DAGs or of one.

import { call, dagLink, path, withQuery } from "./api.js";
import { h } from "./dom.js";
import { option } from "./form.js";
import { badge, span, stateName, time } from "./format.js";
import { dagFilter, dateFilter, filtersOf, forAll, labelFilter, listPage } from "./list.js";
import { noteOn } from "./pages/notes.js";
import { scan, tally } from "./scan.js";
import { choices, empty } from "./widgets.js";

/** @import {Route} from "./api.js" */

export const title = "Runs";

const STATES = [[null, "All"], ["queued", "Queued"], ["running", "Running"], ["held", "Held"], ["success", "Success"], ["failed", "Failed"]];

/** @param {Route} route */
const dagPath = (route) => path`dags/${route.dag || route.query.dag || "~"}`;

/** @param {Route} route */
function chosen(route) {
  const { state } = route.query;
  return { ...filtersOf(route, "logical_date"), ...(state === "held" ? { held: true } : { state }) };
}

/** @param {Route} route */
const ordered = (route) => ({ ...chosen(route), order_by: route.dag || route.query.dag ? "-logical_date" : "-id" });

/** @param {Route} route @returns {Promise<Api.Runs>} */
export const load = (route) =>
  scan(`${dagPath(route)}/dagRuns`, "dag_runs", ordered(route), route, (/** @type {Api.Run} */ run) => `${run.dag_id}/${run.dag_run_id}`);

/** Each leads to the runs that have it. @param {Api.Run} run */
export const labelLinks = (run) => Object.entries(run.labels).map(([name, value]) =>
  h("a.tag.clipped.short", { href: withQuery("#/runs", { label: `${name}=${value}` }) }, `${name}=${value}`));

/** @param {Api.Runs} page @param {Route} route */
export function view(page, route) {
  const rows = page.dag_runs.map((run) => h("tr",
    h("td.narrow", badge(run.state)),
    !route.dag && h("td", h("a.name.clipped.short", { href: dagLink(run.dag_id) }, run.dag_id)),
    h("td.wide", h(".titled", h("a.clipped", { href: dagLink(run.dag_id, run.dag_run_id) }, run.dag_run_id), labelLinks(run)),
      run.partition_key && h(".faint.clipped", `Partition ${run.partition_key}`), run.reason && h(".faint.clipped", run.reason),
      noteOn(run) && h(".faint.clipped", h("span.tag", "note"), " ", run.note),
      run.held && h(".faint.clipped", { title: run.held }, h("span.tag.warning", "held"), " ", run.held)),
    h("td", stateName(run.run_type)), h("td", time(run.logical_date)), h("td", time(run.start_date)), h("td", span(run.duration))));
  const change = async (/** @type {string} */ name, /** @type {object} */ body) =>
    (await call("POST", withQuery(`${dagPath(route)}/${name}`, chosen(route)), body)).runs;
  return listPage({
    title, route, page, rows,
    tools: choices("State", "state", route.query.state, STATES),
    filters: [!route.dag && dagFilter(route), labelFilter(route), dateFilter(route, "Logical date")],
    actions: [
      forAll({
        verb: "Clear", noun: "run", past: "Cleared", tally: () => tally(`${dagPath(route)}/dagRuns`, ordered(route)),
        body: [h("p.faint", "Cleared tasks run again. Their earlier tries and logs are kept."), option("Only failed tasks", { name: "failed", checked: true })],
        apply: (inputs, isDryRun) => change("clearDagRuns", { only_failed: inputs.failed.checked, dry_run: isDryRun }),
      }),
      !["success", "failed"].includes(route.query.state ?? "") && forAll({
        verb: "Cancel", noun: "run", past: "Cancelled", danger: true,
        tally: () => tally(`${dagPath(route)}/dagRuns`, { ...ordered(route), ...(route.query.state ? {} : { state: ["queued", "running"] }) }),
        body: h("p.faint", "Those that have not ended are stopped, and end as failed. Teardowns still run."),
        apply: (_, isDryRun) => change("cancelDagRuns", { dry_run: isDryRun }),
      }),
    ],
    headings: ["State", ...(route.dag ? [] : ["DAG"]), "Run", "Type", "Logical date", "Started", "Duration"],
    nothing: empty("No runs", "Trigger a DAG, or unpause one that has a schedule."),
  });
}
