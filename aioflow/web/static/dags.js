// The list of DAGs.

import { pauseSwitch, triggerButton } from "./actions.js";
import { call, dagLink, get, getSeldom, path, withQuery } from "./api.js";
import { h } from "./dom.js";
import { option } from "./form.js";
import { ago, count, heldCount, mark, none, stamp } from "./format.js";
import { forAll, listPage, menuFilter, oneByOne, paging } from "./list.js";
import { choices, empty } from "./widgets.js";

/** @import {Query, Route} from "./api.js" */

export const title = "DAGs";

/** @type {Record<string, Query>} */
const FILTERS = {
  active: { paused: false },
  paused: { paused: true },
  running: { has_running_runs: true },
  failed: { last_dag_run_state: "failed" },
};

/** @param {Route} route @returns {Query} */
const chosen = ({ query: { q, tag, show = "" } }) => ({ search: q, tags: tag, exclude_stale: !q, ...FILTERS[show] });

/** @param {Route} route */
export async function load(route) {
  /** @type {[Api.Dags, Api.LoadErrors, Api.Tags]} */
  const [page, errors, { tags }] = await Promise.all([
    get("dags", { ...chosen(route), recent_runs: 10, ...paging(route) }),
    getSeldom("importErrors"),
    getSeldom("dagTags", { limit: 1000 }),
  ]);
  return { page, errors, tags };
}

/** @param {Awaited<ReturnType<typeof load>>} data @param {Route} route */
export function view({ page, errors, tags }, route) {
  /** @param {Query} page @returns {Promise<Api.Dag[]>} */
  const read = async (page) => (await get("dags", { ...chosen(route), recent_runs: 0, ...page })).dags;
  return listPage({
    title, route, page, rows: page.dags.map(row),
    tools: choices("Show", "show", route.query.show, [[null, "All"], ["active", "Active"], ["paused", "Paused"], ["running", "Running"], ["failed", "Failed"]]),
    filters: tags.length > 0 && menuFilter(route, "Tag", "tag", [["", "All tags"], ...tags.map((name) => [name, name])]),
    actions: [
      route.query.show !== "paused" && forAll({
        verb: "Pause", noun: "active DAG", past: "Paused",
        apply: oneByOne((page) => read({ ...page, paused: false }), (dag) => call("PATCH", path`dags/${dag.dag_id}`, { is_paused: true })),
      }),
      route.query.show !== "active" && forAll({
        verb: "Unpause", noun: "paused DAG", past: "Unpaused",
        body: [h("p.faint", "A DAG with catchup starts every run that it has missed."), option("Skip those, and run only what falls due from now", { name: "skip" })],
        apply: oneByOne((page) => read({ ...page, paused: true }), (dag, inputs) => call("POST", path`dags/${dag.dag_id}/unpause`, { since: inputs.skip.checked ? "now" : null })),
      }),
    ],
    notices: errors.total_entries > 0 && h("details.notice.problem", { open: errors.total_entries <= 3 },
      h("summary", `${count(errors.total_entries, "error")} in loading DAG files`), errors.import_errors.map(loadError)),
    headings: ["Active", "DAG", "Schedule", "Recent runs", "Last run started", "Next run", ""],
    nothing: empty("No DAGs yet", "Put a DAG file in the folder that ", h("code", "aioflow serve"), " watches, and it appears here."),
  });
}

/** @param {Api.LoadError} error */
export const loadError = (error) => h(".load-error", h("code", error.filename, error.line && `:${error.line}`), h("pre", error.stack_trace));

/** @param {Api.Dag | Api.DagDetails} dag */
export const schedule = (dag) =>
  dag.timetable_summary === "None" ? h("span.faint", "Manual") : h("code.clipped.short", { title: dag.timetable_description }, dag.timetable_summary);

/** @param {Api.Dag | Api.DagDetails} dag */
export const tagLinks = (dag) => dag.tags.map(({ name }) => h("a.tag.clipped.short", { href: withQuery("#/dags", { tag: name }) }, name));

/** @param {Api.Dag} dag */
function row(dag) {
  const runs = dag.recent_runs.toReversed().map((run) => {
    const label = `${run.state}, ${stamp(run.logical_date)}`;
    return h("a", { href: dagLink(dag.dag_id, run.dag_run_id), title: label, "aria-label": label, tabindex: -1 }, mark(run.state));
  });
  const runsIn = (/** @type {string} */ state) => dagLink(dag.dag_id, null, null, { view: "runs", state });
  return h("tr", { key: dag.dag_id },
    h("td.narrow", pauseSwitch(dag)),
    h("td.wide",
      h(".titled", h("a.name", { href: dagLink(dag.dag_id) }, dag.dag_display_name), dag.is_stale && h("span.tag.warning", "not loaded"),
        dag.held_runs > 0 && h("a.tag.warning", { href: runsIn("held") }, `${heldCount(dag.held_runs)} held`), tagLinks(dag)),
      dag.description && h(".faint.clipped", dag.description)),
    h("td", schedule(dag)),
    h("td", runs.length ? h(".recent", runs) : none()),
    h("td", ago(dag.last_run_start_date)),
    h("td", dag.is_paused ? h("span.faint", "Paused") : ago(dag.next_dagrun_run_after)),
    h("td.narrow", h(".buttons", triggerButton(dag, { "aria-label": `Trigger ${dag.dag_id}` }))));
}
