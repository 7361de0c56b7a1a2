// One DAG: its heading, the chosen run, one of its views, and the panel of the chosen task.

import { adopt, cancel, clear, pauseSwitch, triggerButton } from "./actions.js";
import { dagLink, get, getSeldom, path, unlessMissing } from "./api.js";
import { duration, gantt, landing } from "./charts.js";
import { loadError, schedule, tagLinks } from "./dags.js";
import { h } from "./dom.js";
import { ago, badge, heldCount, isFinished, none, span, stamp, stateName, time } from "./format.js";
import { graph } from "./graph.js";
import { grid, runsPerPage } from "./grid.js";
import { jsonAt } from "./json.js";
import { offsetOf } from "./list.js";
import { noteGrid } from "./pace.js";
import { noteBox, noteButton, noteOn } from "./pages/notes.js";
import * as progress from "./pages/progress.js";
import { may } from "./pages/session.js";
import * as panel from "./panel.js";
import * as runs from "./runs.js";
import { foldingQuery, reveal, treeOf, withFormerTasks } from "./tree.js";
import { empty, facts, markdown } from "./widgets.js";

/**
 * @import {Route} from "./api.js"
 * @import {Child} from "./dom.js"
 * @import {Tree} from "./tree.js"
 * @typedef {Awaited<ReturnType<typeof load>>} Loaded
 * @typedef {{
 *   dag: Api.DagDetails, tree: Tree, history: Api.Grid, run: Api.GridRun | null, route: Route,
 *   link(runId?: string, taskId?: string | null): string,
 * }} Scene What every view is given.
 * @typedef {{
 *   title: string, history?: boolean, single?: boolean,
 *   load?(route: Route, dag: Api.DagDetails, run: Api.Run | null): Promise<unknown>, show(scene: Scene, loaded: unknown): Child,
 * }} View `history` views show many runs, and `single` views show the chosen or the latest one.
 */

/** @type {Record<string, View>} */
const VIEWS = {
  grid: { title: "Grid", history: true, show: grid },
  graph: { title: "Graph", single: true, load: (route, dag, run) => getSeldom(path`dags/${route.dag}/graph`, { version: run?.version, ...foldingQuery(dag) }, dag.digest), show: graph },
  gantt: { title: "Gantt", single: true, show: gantt },
  progress: { title: "Progress", single: true, load: progress.load, show: progress.view },
  duration: { title: "Duration", history: true, show: duration },
  landing_times: { title: "Landing times", history: true, show: landing },
  runs: { title: "Runs", load: runs.load, show: ({ route }, /** @type {Api.Runs} */ page) => runs.view(page, route) },
  details: { title: "Details", load: loadDetails, show: details },
  code: { title: "Code", load: (route) => getSeldom(path`dagSources/${route.dag}`), show: code },
};
/** @type {Api.Grid} */
const NO_RUNS = { dag_runs: [], total_entries: 0, offset: 0 };

export const title = "DAG";

/** The run that the address names, or else the latest. @param {Route} route @returns {Promise<Api.Grid>} */
const chosenRun = (route) => get(path`dags/${route.dag}/grid`, { limit: 1, dag_run_id: route.run }).then(noteGrid);

/** Each call waits only for the answers that it needs, since every round trip shows. @param {Route} route */
export async function load(route) {
  const named = route.run ? chosenRun(route) : null;
  const [stage, task] = await Promise.all([
    loadStage(route, named),
    named && route.task ? panel.load(route, named.then((grid) => grid.dag_runs.at(0))).catch(unlessMissing) : null,
    named,
  ]);
  return { ...stage, task: stage.run && task };
}

/** @param {Route} route @param {Promise<Api.Grid> | null} named */
async function loadStage(route, named) {
  const address = path`dags/${route.dag}`;
  /** @type {Api.DagDetails} */
  const dag = await getSeldom(`${address}/details`);
  const name = [route.query.view, dag.default_view].find((one) => Object.hasOwn(VIEWS, one ?? "")) ?? "grid", kind = VIEWS[name];
  // Until another page of runs is asked for, it is the one that has the chosen run.
  const page = route.query.offset ? { offset: offsetOf(route) } : { including: route.run };
  const choosing = named ?? (kind.single ? chosenRun(route) : Promise.resolve(NO_RUNS));
  const outlineOf = (/** @type {string | null | undefined} */ version) => getSeldom(`${address}/outline`, { version }, dag.digest);
  /** @type {[Api.Grid, Api.Grid, Api.Outline, Api.Runs, Api.Runs]} */
  const [history, chosen, outline, recent, held] = await Promise.all([
    kind.history ? get(`${address}/grid`, { limit: runsPerPage(), ...page }).then(noteGrid) : NO_RUNS,
    choosing,
    // One run is drawn on the graph that it ran.
    kind.single ? choosing.then((grid) => outlineOf(grid.dag_runs.at(0)?.version)) : outlineOf(null),
    kind.single ? getSeldom(`${address}/dagRuns`, { limit: 25, order_by: "-logical_date" }) : NO_RUNS,
    dag.held_runs > 0 ? getSeldom(`${address}/dagRuns`, { held: true, limit: 1, order_by: "-id", scan: "start" }) : NO_RUNS,
  ]);
  const run = chosen.dag_runs.at(0) ?? null;
  const idle = run && !run.held && (run.state === "queued" || (dag.is_paused || dag.is_stale) && !isFinished(run.state));
  const tree = withFormerTasks(treeOf(outline), kind.history ? history.dag_runs : chosen.dag_runs);
  reveal(dag, tree, route);
  /** @type {[unknown, Api.Why | null]} */
  const [content, why] = await Promise.all([kind.load?.(route, dag, run), idle ? get(`${address}/why`, { dag_run_id: run.dag_run_id }) : null]);
  return { dag, tree, name, history, run, recent: recent.dag_runs, content, why: why?.why, heldRun: run?.held ? run : held.dag_runs.at(0) };
}

/** @param {Loaded} data @param {Route} route */
export function view(data, route) {
  const { dag, name, run, task } = data, { offset, find, map_index: index } = route.query;
  /** @type {Scene["link"]} */
  const link = (runId, taskId) => dagLink(dag.dag_id, runId, taskId, { view: name, offset, find });
  const tabs = Object.entries(VIEWS).map(([view, { title }]) => h("a", {
    href: dagLink(dag.dag_id, route.run, view === "runs" ? null : route.task, { view, map_index: view === "runs" ? null : index }), "aria-current": view === name && "page",
  }, title));
  const hasRunBar = run && (VIEWS[name].history || VIEWS[name].single);
  return h(".dag",
    h(".dag-heading",
      pauseSwitch(dag),
      h(".grow", h(".titled", h("h1", dag.dag_display_name), tagLinks(dag)), dag.description && h(".faint.clipped", dag.description)),
      facts([["Schedule", schedule(dag)], ["Next run", dag.is_paused ? "Paused" : ago(dag.next_dagrun_run_after)]]),
      triggerButton(dag, { class: "primary" }, name)),
    h("nav.tabs", { "aria-label": "Views" }, tabs),
    loadNotice(dag),
    data.heldRun && heldNotice(data, data.heldRun),
    h(".split",
      h(".stage",
        hasRunBar && runBar(data, run, route),
        hasRunBar && noteBox(run, "banner"),
        data.why && h("p.notice.banner", data.why),
        h(".view", { key: name, tabindex: 0 }, VIEWS[name].show({ ...data, route, link }, data.content))),
      task && panel.view(task, route, link(route.run))));
}

/** @param {Api.DagDetails} dag */
function loadNotice({ is_stale: isStale, import_errors: errors }) {
  if (!errors.length) return isStale && h("p.notice.banner", "This DAG is not loaded: its file is gone, or no longer defines it. Its history is kept, and its runs wait.");
  return h(".notice.problem.banner.load-errors", { tabindex: 0 },
    h("b", "Its file has an error."), isStale && " The DAG is not loaded. Its history is kept, and its runs wait.", errors.map(loadError));
}

/** @param {Loaded} data @param {Api.Run} heldRun */
function heldNotice({ dag, run }, heldRun) {
  // The count is read less often than the chosen run is.
  const many = Math.max(dag.held_runs, 1);
  const who = heldRun === run ? "This run is held." : `${heldCount(many)} ${many === 1 ? "run is held." : "runs are held."}`;
  return h(".notice.problem.banner.titled.held",
    h("span.grow", h("b", who), " ", heldRun.held, " ", h("a", { href: dagLink(dag.dag_id, null, null, { view: "runs", state: "held" }) }, "See the held runs.")),
    may("operator") && h("button", { onclick: () => adopt({ ...dag, held_runs: many }) }, "Adopt"));
}

/** @param {Loaded} data @param {Api.GridRun} run @param {Route} route */
function runBar({ dag, recent, name }, run, route) {
  const listed = recent.some((one) => one.dag_run_id === run.dag_run_id) ? recent : [run, ...recent];
  const conf = jsonAt(run, "conf");
  return h(".run-bar",
    badge(run.state),
    run.held && h("span.tag.warning", "held"),
    recent.length ? h("select", {
      "aria-label": "Run", drawn: (/** @type {HTMLSelectElement} */ select) => (select.value = run.dag_run_id),
      onchange: (event) => (location.hash = dagLink(dag.dag_id, event.target.value, route.task, { view: name })),
    }, listed.map((one) => h("option", { value: one.dag_run_id }, one.dag_run_id))) : h("span.name.clipped", run.dag_run_id),
    h("span.faint.clipped.grow", { title: conf },
      [run.reason, `${stateName(run.run_type)} for ${run.partition_key ?? stamp(run.logical_date)}`, run.duration != null && `took ${span(run.duration)}`, conf !== "{}" && conf]
        .filter(Boolean).join(" · ")),
    h(".titled", runs.labelLinks(run)),
    noteButton(noteOn(run), dag.dag_id, run.dag_run_id),
    may("operator") && h("button", { onclick: () => clear(dag.dag_id, run.dag_run_id) }, "Clear run"),
    may("operator") && !isFinished(run.state) && h("button", { onclick: () => cancel(dag.dag_id, run.dag_run_id, Boolean(run.reason)) }, run.reason ? "Stop teardowns" : "Cancel run"));
}

/** @param {Route} route @param {Api.DagDetails} dag */
function loadDetails(route, dag) {
  return Promise.all([get(path`dags/${route.dag}/why`), getSeldom(path`dags/${route.dag}/tasks`, { order_by: "graph" }, dag.digest)]);
}

/** @param {Scene} scene @param {[Api.Why, Api.Tasks]} loaded */
function details({ dag }, [{ why }, { tasks }]) {
  const documented = tasks.filter((task) => task.doc_html);
  const params = Object.entries(dag.params).map(([name, param]) => [name, param.required ? "Required" : h("code", jsonAt(param, "value"))]);
  return h(".page.columns",
    h("section.card",
      dag.doc_html && markdown(dag.doc_html),
      documented.map((task) => h(".task-doc", h("h3", h("code", task.task_id)), markdown(task.doc_html ?? ""))),
      !dag.doc_html && !documented.length && empty("No documentation", "Give the DAG ", h("code", "doc_md"), ", or its ", h("code", "@dag"), " function a docstring.")),
    h("section.card", h("p.notice", why), facts([
      ["Id", dag.dag_id],
      ["File", h("code.wraps", dag.fileloc)],
      ["Owners", dag.owners.join(", ") || none()],
      ["Schedule", dag.timetable_description || schedule(dag)],
      ["Time zone", dag.timezone],
      ["Start date", time(dag.start_date)],
      ["End date", time(dag.end_date)],
      ["Catchup", dag.catchup ? "Yes" : "No"],
      ["Tasks", dag.task_count],
      ["Max active runs", dag.max_active_runs ?? "Default"],
      ["Max active tasks", dag.max_active_tasks],
    ]), params.length > 0 && [h("h3", "Params"), facts(params)]));
}

const KEYWORDS = "and as assert async await break class continue def del elif else except finally for from if import in is lambda " +
  "not or pass raise return try while with yield None True False";
const TOKEN = new RegExp(
  String.raw`(#.*)|("""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|(@[\w.]+|\b\d[\w.]*)|\b(${KEYWORDS.replaceAll(" ", "|")})\b`, "g");
const TOKEN_CLASSES = ["comment", "string", "constant", "keyword"];

/** @param {Scene} scene @param {Api.Source} source */
function code({ dag }, { content }) {
  if (!content) return empty("No source", "This DAG has no file, or its file is over 1 MB.");
  const parts = content.split(TOKEN).map((text, at) => text && (at % 5 ? h("span", { class: TOKEN_CLASSES[(at % 5) - 1] }, text) : text));
  const numbers = content.trimEnd().split("\n").map((_, at) => at + 1).join("\n");
  return h(".page", h("code.faint.wraps", dag.fileloc),
    h(".source.card", { tabindex: 0 }, h("pre.numbers", { "aria-hidden": true }, numbers), h("pre", parts.filter(Boolean))));
}
