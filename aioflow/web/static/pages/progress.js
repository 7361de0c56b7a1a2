// One run as it goes: what its tasks have published, its messages, and its steps and child runs.

import { call, get, runPath, taskLink } from "../api.js";
import { h } from "../dom.js";
import { dialog, field, jsonIn } from "../form.js";
import { isFinished, number, taskName, time } from "../format.js";
import { jsonAt, membersOf, objectOf } from "../json.js";
import { offsetOf, PAGE_SIZE, pager } from "../list.js";
import { empty, table } from "../widgets.js";
import { may } from "./session.js";
import { loadSteps, stepsTable } from "./steps.js";

/**
 * @import {Route} from "../api.js"
 * @import {Scene} from "../dag.js"
 * @import {Child} from "../dom.js"
 */

const LONGEST_VALUE = 2000;

/** Both lists come oldest first, and are shown latest first. @param {string} address @param {number} offset */
async function latest(address, offset) {
  const end = Math.max(0, (await get(address, { limit: 0 })).total_entries - offset), first = Math.max(0, end - PAGE_SIZE);
  return get(address, { offset: first, limit: end - first });
}

/** @param {Route} route @param {Api.Dag} _dag @param {Api.Run | null} run */
export async function load(route, _dag, run) {
  if (!run) return null;
  const address = runPath(route.dag, run.dag_run_id);
  /** @type {[Api.RunUpdates, Api.RunMessages, Api.DurableCalls]} */
  const lists = await Promise.all([
    latest(`${address}/updates`, offsetOf(route, "updates_from")),
    latest(`${address}/messages`, offsetOf(route, "messages_from")),
    loadSteps(route, run.dag_run_id),
  ]);
  return lists;
}

/** @param {string} json */
const value = (json) => h("code", json.length > LONGEST_VALUE ? `${json.slice(0, LONGEST_VALUE)}…` : json);

/** @param {string} title @param {number} total @param {Child} content @param {string} advice @param {Child} [button] */
const section = (title, total, content, advice, button) => [
  h(".heading", h("h2", `${title} `, h("span.faint", number(total))), button),
  total ? content : h("p.faint", advice),
];

/** @param {Scene} scene @param {Awaited<ReturnType<typeof load>>} lists */
export function view({ run, route }, lists) {
  if (!run || !lists) return empty("No runs yet");
  const [updates, messages, steps] = lists;
  const task = (/** @type {string} */ id, /** @type {number} */ index) =>
    h("a.clipped.short", { href: taskLink(route.dag, run.dag_run_id, id, index, { view: route.query.view }) }, taskName(id, index));
  const published = updates.updates.toReversed().map((one) =>
    h("tr", h("td.wide", value(jsonAt(one, "value"))), h("td", task(one.task_id, one.map_index)), h("td", time(one.at))));
  const posted = messages.messages.toReversed().map((one) => h("tr",
    h("td.wide", h(".name", one.name), value(jsonAt(one, "payload"))),
    h("td", one.taken_by ? task(one.taken_by, one.map_index) : h("span.tag", "unread")), h("td", time(one.posted_at))));
  return h(".page",
    section("Updates", updates.total_entries, [table(["Value", "Task", "Published"], published), pager(route, published.length, updates, "updates_from")],
      "No task of this run has published its progress."),
    section("Messages", messages.total_entries, [table(["Message", "Taken by", "Posted"], posted), pager(route, posted.length, messages, "messages_from")],
      "Nothing has been posted to this run.", may("operator") && !isFinished(run.state) && h("button", { onclick: () => post(run) }, "Post a message")),
    section("Steps and child runs", steps.total_entries, stepsTable(steps, route, run.dag_run_id), "No task of this run has made a durable call."));
}

/** @param {Api.Run} run */
function post(run) {
  // With an id, sending it again after a lost answer adds nothing.
  const id = `form-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
  dialog({
    title: "Post a message",
    verb: "Post",
    body: [
      field("Name", h("input", { name: "name", required: true, maxlength: 250 }), "The name that a task of the run receives."),
      field("Payload", h("textarea", { name: "payload", rows: 3, placeholder: '{"approved": true}' }), "Optional JSON."),
    ],
    async submit(inputs) {
      await call("POST", `${runPath(run.dag_id, run.dag_run_id)}/messages`, objectOf([...membersOf({ name: inputs.name.value, id }), ["payload", jsonIn(inputs.payload)]]));
      return "The message was posted.";
    },
  });
}
