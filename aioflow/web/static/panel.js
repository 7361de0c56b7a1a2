// The panel of one task instance: why it waits or did not run, its tries, its log, its XCom and its rendered fields.

import { clear, markAs, waitButtons } from "./actions.js";
import { dagLink, get, getSeldom, here, path, runPath, taskLink, taskPath, unlessMissing } from "./api.js";
import { h } from "./dom.js";
import { badge, isFinished, none, span, stamp, stateName, taskName, time } from "./format.js";
import { jsonAt } from "./json.js";
import { offsetOf, PAGE_SIZE, pager } from "./list.js";
import { log } from "./log.js";
import { noteBox, noteButton, noteOn } from "./pages/notes.js";
import { may } from "./pages/session.js";
import { loadSteps, stepsTable } from "./pages/steps.js";
import { card, latestOf } from "./requests.js";
import { choices, empty, facts, markdown, table } from "./widgets.js";

/**
 * @import {Route} from "./api.js"
 * @import {Child} from "./dom.js"
 * @typedef {Awaited<ReturnType<typeof load>>} Loaded
 * @typedef {{instance: Api.Instance, declared: Api.Task | null, steps: Api.DurableCalls | null}} Opened
 * @typedef {{title: string, load?(address: string, index: number): Promise<unknown>, show(task: Opened, route: Route, loaded: unknown): Child}} Tab
 */

/** @type {Record<string, Tab>} */
const TABS = {
  log: { title: "Log", show: log },
  steps: { title: "Steps", show: ({ steps }, route) => (steps?.total_entries ? stepsTable(steps, route) : empty("No steps", "The task has made no durable call.")) },
  xcom: { title: "XCom", load: (address, index) => get(`${address}/xcomEntries`, { map_index: index, limit: 200 }), show: xcom },
  rendered: { title: "Rendered", show: rendered },
  tries: { title: "Tries", load: (address, index) => get(`${address}/tries`, { map_index: index }), show: tries },
  about: { title: "About", show: about },
};

/** @param {Route} route */
const indexOf = (route) => (Number(route.query.map_index) >= 0 ? Number(route.query.map_index) : -1);
/** @param {Route} route */
const tabOf = ({ query: { tab = "" } }) => (Object.hasOwn(TABS, tab) ? tab : "log");
/** @param {Route} route @param {string} task @param {number} index */
const linkTo = ({ dag, run, query }, task, index) => taskLink(dag, run, task, index, { ...query, try: null, from: null, only: null, steps_from: null, tab: null });

/** @param {Route} route @param {Promise<Api.GridRun | undefined>} run */
export async function load(route, run) {
  // A task that the DAG has dropped still has its history.
  const declaredIn = (/** @type {string | null} */ version) => getSeldom(path`dags/${route.dag}/tasks/${route.declared}`, { version }).catch(unlessMissing);
  /** @type {[Api.Task | null | undefined, Api.Task | null, Awaited<ReturnType<typeof loadInstances>>]} */
  const [declared, loaded, found] = await Promise.all([run.then((one) => one && declaredIn(one.version)), declaredIn(null), loadInstances(route, run)]);
  return { declared: declared ?? null, isFormer: !loaded, ...found };
}

/** @param {Route} route @param {Promise<Api.GridRun | undefined>} run */
async function loadInstances(route, run) {
  const { dag, task } = route, index = indexOf(route);
  const narrowed = index >= 0 ? { map_index: index } : { offset: offsetOf(route, "from"), state: route.query.only };
  /** @type {Api.Instances} */
  const page = await get(`${runPath(dag, route.run)}/taskInstances`, { task_id: task, order_by: "graph", limit: PAGE_SIZE, ...narrowed });
  const first = page.task_instances.at(0);
  // The declared id of a task in a loop lists its iterations, which have ids of their own.
  const instance = first?.map_index === index && first.task_id === task ? first : null;
  const place = { dag_id: dag, run_id: route.run, task_id: task, map_index: index };
  /** @type {[Api.Why | null | undefined, Api.Waits | null, Awaited<ReturnType<typeof latestOf>>, Api.DurableCalls | null, Api.Instance | null, unknown]} */
  const [why, waits, asked, steps, undo, content] = await Promise.all([
    instance && run.then((one) => one && reason(instance, one)),
    ["up_for_reschedule", "deferred", "running"].includes(instance?.state ?? "") ? get("waits", place) : null,
    instance?.try_number ? latestOf(dag, route.run, task, index) : null,
    instance?.try_number ? loadSteps(route, route.run, task, index) : null,
    instance?.try_number ? undoOf(instance) : null,
    instance && TABS[tabOf(route)].load?.(taskPath(dag, route.run, task), index),
  ]);
  return { page, instance, why: why?.why, wait: waits?.waits.at(0), asked, steps, undo, content };
}

/** @param {Api.Instance} instance */
async function undoOf({ dag_id: dag, dag_run_id: run, task_id: task, map_index: index }) {
  /** @type {Api.Instances} */
  const page = await get(`${runPath(dag, run)}/taskInstances`, { task_id: `${task}${index >= 0 ? `:${index}` : ""}:undo`, order_by: "graph", limit: 1 });
  return page.task_instances.at(0) ?? null;
}

/** Why it has not started, or never did. @param {Api.Instance} instance @param {Api.GridRun} run */
function reason(instance, run) {
  const { state } = instance, address = path`dags/${instance.dag_id}/why`;
  const query = { dag_run_id: instance.dag_run_id, task_id: instance.task_id, map_index: instance.map_index };
  if (!isFinished(state)) return get(address, query).catch(unlessMissing);
  if (!["skipped", "upstream_failed"].includes(state ?? "") || instance.marked_at || instance.passed_over || instance.error) return null;
  // The engine loads a finished run to say why, so it is asked only once.
  return getSeldom(address, query, `${state} ${instance.end_date} ${run.end_date}`).catch(unlessMissing);
}

/** @param {Loaded} data @param {Route} route @param {string} closeLink */
export function view(data, route, closeLink) {
  const { dag, run, task } = route, index = indexOf(route), { instance, declared, isFormer } = data, tab = tabOf(route);
  const drawn = (/** @type {HTMLElement} */ aside, /** @type {boolean} */ isNew) => isNew && aside.focus({ preventScroll: true });
  return h("aside.panel", { "aria-label": "Task", key: `${task}/${index}`, tabindex: -1, drawn },
    h("header",
      h(".grow",
        h("h2.wraps", taskName(task, index), instance?.rendered_map_index && h("span.faint", ` ${instance.rendered_map_index}`)),
        h(".faint", task.includes(":") ? callerLink(route) : declared?.operator_name, index >= 0 && [" · ", h("a", { href: here({ map_index: null, try: null }) }, "all instances")],
          task !== route.declared && !task.includes(":") && [" · ", h("a", { href: linkTo(route, route.declared, -1) }, "all iterations")])),
      h("a.button.close", { href: closeLink, "aria-label": "Close the panel", title: "Close (Esc)" }, "×")),
    h(".titled", instance && badge(instance.state),
      h("span.faint.grow", instance && instance.try_number > 0 && [`Try ${instance.try_number}`, instance.duration != null && ` · ${span(instance.duration)}`]),
      h(".buttons",
        instance && noteButton(noteOn(instance), dag, run, task, index),
        may("operator") && h("button", { disabled: isFormer, onclick: () => clear(dag, run, task, index) }, "Clear"),
        may("operator") && h("button", { disabled: isFormer, onclick: () => markAs(instance?.state === "success" ? "failed" : "success", dag, run, task, index) }, "Mark"))),
    instance?.error && !instance.marked_at && h("pre.notice.problem", { tabindex: 0 }, instance.error),
    isFormer && h("p.notice.former", "The DAG's code no longer has this task. If it was renamed, clear or mark it under its new id."),
    noteBox(instance),
    h(".remarks", instance && remarks(instance).map((remark) => h("p.notice.remark", remark))),
    instance?.triggered_run && h("p.notice.wraps", "Triggered the run ",
      h("a", { href: dagLink(instance.triggered_run[0], instance.triggered_run[1]) }, instance.triggered_run.join(" · "))),
    data.undo && h("p.notice.titled.undo", h("a.grow", { href: linkTo(route, data.undo.task_id, -1) }, "Its undo"), badge(data.undo.state)),
    data.asked && card(data.asked, route),
    data.why && data.asked?.request.request_state !== "waiting"
      && h(".notice.titled", h("span.grow", data.why), data.wait && data.wait.kind !== "input" && waitButtons(data.wait)),
    !instance ? instances(data, route) : [
      h("nav.tabs", { "aria-label": "Task views" }, Object.entries(TABS).map(([name, { title }]) =>
        (name !== "steps" || name === tab || Boolean(data.steps?.total_entries)) && h("a", { href: here({ tab: name }), "aria-current": name === tab && "page" }, title))),
      h(".panel-body", { key: tab }, TABS[tab].show({ instance, declared, steps: data.steps }, route, data.content)),
    ]);
}

/** For a step or an undo. Its id has the index of the mapped instance that it belongs to. @param {Route} route */
function callerLink(route) {
  const parts = route.task.split(":"), isUndo = /^undo\d*$/.test(parts.pop() ?? "");
  const callerIndex = parts.length === 2 && /^\d+$/.test(parts[1]) ? Number(parts.pop()) : -1, caller = parts.join(":");
  return [isUndo ? "The undo of " : "A step of ", h("a", { href: linkTo(route, caller, callerIndex) }, taskName(caller, callerIndex))];
}

/** What its state alone does not tell. @param {Api.Instance} one */
const remarks = (one) => [
  one.marked_at && `Marked as ${stateName(one.state)} by hand at ${stamp(one.marked_at)}.${one.try_number > 0 ? " Tries shows how it really went." : ""}`,
  one.passed_over && "Passed over: new code added it when the tasks below it had started. Clear it to run it.",
  one.undone && "Its work has been undone. A repair of the run does it again.",
  one.stopped && "Stopped when its run was cut short.",
  one.still_running && "Its code is still running, though it was told to stop. It keeps its slots until it returns.",
  one.task_note && `Note: ${one.task_note}`,
].filter(Boolean);

/** @param {Api.Instance} one */
const flags = (one) => [one.marked_at && "marked", one.passed_over && "passed over", one.still_running && "still running"]
  .map((name) => name && [" ", h("span.tag", name)]);

/** @param {Loaded} data @param {Route} route */
function instances({ page, declared }, route) {
  const found = page.task_instances, iterationOf = (/** @type {Api.Instance} */ one) => (one.task_id === route.task ? "" : `Iteration ${one.task_id.split("@")[1]} `);
  if (!page.total_entries && !route.query.only && (!declared?.is_mapped || indexOf(route) >= 0)) return empty("Not in this run", "The run has no such task instance.");
  const rows = found.map((one) => h("tr",
    h("td.wide", h("a.name", { href: one.task_id === route.task ? here({ map_index: one.map_index }) : linkTo(route, one.task_id, one.map_index) },
      iterationOf(one), one.map_index >= 0 && `[${one.map_index}] ${one.rendered_map_index ?? ""}`)),
    h("td", badge(one.state), flags(one)), h("td", one.try_number), h("td", span(one.duration))));
  const states = [[null, "All"], ["running", "Running"], ["success", "Success"], ["failed", "Failed"]];
  return h(".panel-body",
    choices("State", "only", route.query.only, states, "from"),
    found.length ? table(["Instance", "State", "Try", "Duration"], rows) : empty(page.total_entries ? "This page is past the end" : "No instances"),
    pager(route, found.length, page, "from"));
}

/** @param {string} name @param {string | undefined} text */
const value = (name, text) => h("section", h("h3.wraps", name), h("pre.value", { tabindex: 0 }, text));

/** @param {Opened} _task @param {Route} _route @param {Api.XComs} page */
function xcom(_task, _route, { xcom_entries: entries }) {
  return entries.length ? entries.map(({ key, preview }) => value(key, preview)) : empty("No XCom", "The task has no result, and has pushed nothing.");
}

/** @param {Opened} task */
function rendered({ instance: { rendered_fields: fields } }) {
  const names = Object.keys(fields).filter((name) => fields[name] !== null);
  if (!names.length) return empty("No rendered fields", "They are kept when a task that has templates runs.");
  return names.map((name) => value(name, typeof fields[name] === "string" ? fields[name] : jsonAt(fields, name, 2)));
}

/** @param {Opened} _task @param {Route} _route @param {Api.Instances} page */
function tries(_task, _route, { task_instances: found }) {
  if (!found.length) return empty("No tries yet");
  return table(["Try", "State", "Started", "Duration"], found.map((one) => [
    h("tr", h("td", h("a.name", { href: here({ tab: null, try: one.try_number }) }, `Try ${one.try_number}`)),
      h("td", badge(one.state), flags(one)), h("td", time(one.start_date)), h("td", span(one.duration))),
    one.error && h("tr.continued", h("td.faint.wraps", { colspan: 4 }, one.error)),
  ]));
}

/** @param {Opened} task */
function about({ instance, declared }) {
  return [
    declared?.doc_html && markdown(declared.doc_html),
    facts([
      ["Run", instance.dag_run_id],
      ["Started", time(instance.start_date)],
      ["Ended", time(instance.end_date)],
      ["Trigger rule", declared ? stateName(declared.trigger_rule) : none()],
      ["Retries", instance.max_tries],
      ["Pool", instance.pool || none()],
      ["Owner", declared?.owner ?? none()],
      ["Downstream", declared?.downstream_task_ids.slice(0, 50).join(", ") || none()],
    ]),
  ];
}
