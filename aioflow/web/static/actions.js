// The dialogs that change something: trigger, unpause, clear, mark, cancel and adopt.

import { call, dagLink, get, path, runPath, taskPath } from "./api.js";
import { h } from "./dom.js";
import { dialog, field, FieldError, jsonIn, option } from "./form.js";
import { badge, count, heldCount, number, stamp, taskName } from "./format.js";
import { membersOf, objectOf, parse } from "./json.js";
import { may } from "./pages/session.js";
import { paramFields } from "./params.js";
import { action } from "./widgets.js";

/**
 * @import {Child, Props} from "./dom.js"
 * @import {Inputs} from "./form.js"
 */

/** @param {Api.Dag} dag */
export function pauseSwitch(dag) {
  const toggle = () => (dag.is_paused ? unpause(dag) : call("PATCH", path`dags/${dag.dag_id}`, { is_paused: true }));
  return h("button.switch", {
    role: "switch", "aria-checked": !dag.is_paused, "aria-label": `${dag.dag_id} is active`,
    title: dag.is_paused ? `Paused.${may("operator") ? " Click to unpause." : ""}` : `Active.${may("operator") ? " Click to pause." : ""}`,
    disabled: !may("operator"), onclick: action(toggle),
  });
}

/** @param {Api.Dag} dag */
async function unpause(dag) {
  const address = path`dags/${dag.dag_id}/unpause`;
  /** @type {Api.Unpaused} */
  const due = await call("POST", address, { dry_run: true });
  if ((due.runs ?? 0) <= 1) return call("POST", address, {});
  dialog({
    title: `Unpause ${dag.dag_id}`,
    verb: "Unpause",
    body: [
      h("p", `This starts ${due.more ? "more than " : ""}${count(due.runs ?? 0, "run")} that are due`, due.first && `, from ${stamp(due.first)} on`, "."),
      option("Skip them, and run only what falls due from now", { name: "skip" }),
    ],
    submit: (inputs) => call("POST", address, { since: inputs.skip.checked ? "now" : null }),
  });
}

/** @param {Api.Dag} dag @param {Props} props @param {string} [view] In which the new run is shown. */
export const triggerButton = (dag, props, view) =>
  may("operator") && h("button", { ...props, disabled: dag.is_stale, onclick: action(() => trigger(dag.dag_id, view)) }, "Trigger");

/** @param {string} dagId @param {string} [view] */
async function trigger(dagId, view) {
  /** @type {Api.DagDetails} */
  const dag = await get(path`dags/${dagId}/details`);
  const params = paramFields(dag.params), hasParams = params.shown.length > 0;
  let unpauses = false;
  dialog({
    title: `Trigger ${dagId}`,
    verb: "Trigger",
    body: [
      params.shown,
      h("details", { open: !hasParams }, h("summary", "Run options"), h(".fields",
        field("Run id", h("input", { name: "dag_run_id", placeholder: "Made for you", maxlength: 250, "data-about": "run id\nrun_id\nalready has a run" })),
        field("Logical date (UTC)", h("input", { name: "logical_date", type: "datetime-local", step: 1, "data-about": "logical date\nlogical_date" }), "By default, now."),
        field("Partition key", h("input", { name: "partition_key", maxlength: 250, "data-about": "partition" }), "For a DAG that has partitions."),
        field(hasParams ? "More conf" : "Conf", h("textarea", { name: "conf", rows: 3, placeholder: '{"id": 7}' }), "A JSON object."))),
      dag.is_paused && option("Unpause the DAG. The run waits for as long as it is paused.", { name: "unpause", checked: true }),
    ],
    async submit(inputs) {
      const values = params.read(inputs), more = jsonIn(inputs.conf, "{}");
      if (!more.startsWith("{")) throw new FieldError(inputs.conf, 'This must be a JSON object, such as {"id": 7}.');
      const twice = Object.keys(parse(more)).find((name) => Object.hasOwn(dag.params, name));
      if (twice !== undefined) throw new FieldError(inputs.conf, `${twice} has a field of its own. Give its value there.`);
      // What was typed goes in as text, so that its numbers stay as they are.
      const conf = `{${[objectOf(values), more].map((object) => object.slice(1, -1).trim()).filter(Boolean).join(", ")}}`;
      const options = membersOf({
        dag_run_id: inputs.dag_run_id.value.trim() || null,
        logical_date: inputs.logical_date.value ? `${inputs.logical_date.value}Z` : null,
        partition_key: inputs.partition_key.value.trim() || null,
      });
      /** @type {Api.Run} */
      const run = await call("POST", path`dags/${dagId}/dagRuns`, objectOf([["conf", conf], ...options]));
      location.hash = dagLink(dagId, run.dag_run_id, null, { view });
      unpauses = Boolean(inputs.unpause?.checked);
    },
    after: () => unpauses && action(() => unpause(dag))(),
  });
}

const LISTED = 200;

/** @param {Api.Instances} page @param {string} what */
function touched({ task_instances: tasks, total_entries: total }, what) {
  const shown = h(".touched",
    h("p", total ? `This ${what} ${count(total, "task instance")}:` : "With these options it changes nothing."),
    total > 0 && h("ul", { tabindex: 0 },
      tasks.slice(0, LISTED).map((task) => h("li", h("span", taskName(task.task_id, task.map_index)), badge(task.state))),
      total > LISTED && h("li.faint", `and ${number(total - LISTED)} more`)));
  return { shown, ready: total > 0 };
}

/** @param {Inputs} inputs */
const reach = (inputs) => ({ include_downstream: Boolean(inputs.downstream?.checked), include_upstream: Boolean(inputs.upstream?.checked) });

/** With no task, the whole run. @param {string} dag @param {string} run */
export function clear(dag, run, task = "", index = -1) {
  /** @param {Inputs} inputs @param {boolean} dryRun */
  const send = (inputs, dryRun) => call("POST", path`dags/${dag}/clearTaskInstances`, {
    dag_run_id: run, task_ids: task ? [index >= 0 ? [task, index] : task] : null,
    only_failed: inputs.failed.checked, steps: inputs.steps.checked, dry_run: dryRun, ...reach(inputs),
  });
  dialog({
    title: `Clear ${task ? taskName(task, index) : "the run"}`,
    verb: "Clear",
    body: [
      h("p.faint", "Cleared tasks run again. Their earlier tries and logs are kept."),
      h(".options",
        task && [option("Downstream", { name: "downstream", checked: true }), option("Upstream", { name: "upstream" })],
        option("Only failed", { name: "failed" }), option("Repeat succeeded steps too", { name: "steps" })),
    ],
    preview: async (inputs) => touched(await send(inputs, true), "clears"),
    submit: async (inputs) => `Cleared ${count((await send(inputs, false)).total_entries, "task instance")}.`,
  });
}

/** @param {string} state @param {string} dag @param {string} run @param {string} task @param {number} index */
export function markAs(state, dag, run, task, index) {
  const address = taskPath(dag, run, task) + (index >= 0 ? `/${index}` : "");
  /** @param {Inputs} inputs @param {string} ending */
  const send = (inputs, ending) => call("PATCH", address + ending, { new_state: inputs.state.value, ...reach(inputs) });
  dialog({
    title: `Mark ${taskName(task, index)}`,
    verb: "Mark",
    body: [
      field("As", h("select", { name: "state", value: state }, ["success", "failed", "skipped"].map((one) => h("option", one))),
        "A task that is running or waiting is stopped."),
      h(".options", option("Downstream", { name: "downstream" }), option("Upstream", { name: "upstream" })),
    ],
    preview: async (inputs) => touched(await send(inputs, "/dry_run"), "marks"),
    submit: async (inputs) => `Marked ${count((await send(inputs, "")).total_entries, "task instance")}.`,
  });
}

/** A run that `isAborted` has only its teardowns left, and cancelling it stops those. @param {string} dag @param {string} run @param {boolean} isAborted */
export function cancel(dag, run, isAborted) {
  const verb = isAborted ? "Stop the teardowns" : "Cancel the run";
  dialog({
    title: verb,
    verb,
    danger: true,
    body: isAborted
      ? h("p", h("code", run), " is already ending, and waits only for its teardowns. If they are stopped, what they would clean up is left.")
      : h("p", "The tasks of ", h("code", run), " are stopped, and it ends as failed. Teardowns still run."),
    async submit() {
      const { state } = await call("POST", `${runPath(dag, run)}/cancel`, { stop_teardowns: isAborted });
      return state === "success" && "The run had already succeeded. Nothing was changed.";
    },
  });
}

/** @param {Api.Dag} dag */
export function adopt(dag) {
  dialog({
    title: `Adopt the new code of ${dag.dag_id}`,
    verb: "Adopt",
    danger: true,
    body: [
      h("p", `This releases every held run of the DAG (${heldCount(dag.held_runs)} now) onto the code that is loaded. A task that it adds then runs, even if that repeats work under another name. One that is above only started tasks is passed over.`),
      h("p.faint", "To release them without that, restore the old code, or declare a rename with ", h("code", "was="), "."),
    ],
    submit: async () => `Released ${count((await call("POST", path`dags/${dag.dag_id}/adopt`, {})).runs, "run")}.`,
  });
}

/** The choice of the state that a cancelled wait's task gets. @param {string} label */
export const endsAs = (label) => field(label, h("select", { name: "state" }, ["failed", "skipped", "success"].map((one) => h("option", one))));

/** @param {Api.Wait} wait */
function cancelWait({ dag_id: dag, run_id: run, task_id: task, map_index: index }) {
  dialog({
    title: `Cancel the wait of ${taskName(task, index)}`,
    verb: "Cancel the wait",
    danger: true,
    body: endsAs("The task ends as"),
    async submit(inputs) {
      const marked = await call("PATCH", `${taskPath(dag, run, task)}/${index}`, { new_state: inputs.state.value, only_unfinished: true });
      return marked.total_entries ? "The wait was cancelled." : "The wait had already ended. Nothing was changed.";
    },
  });
}

/** @param {string} signal @param {string} address */
function approve(signal, address) {
  dialog({
    title: "Approve",
    verb: "Send the signal",
    body: [
      h("p", "Every task that waits for ", h("code", signal), " goes on."),
      field("Payload", h("textarea", { name: "payload", rows: 3, placeholder: '{"approved": true}' }), "Optional JSON. It becomes the sensor's result."),
    ],
    async submit(inputs) {
      await call("POST", address, objectOf([["payload", jsonIn(inputs.payload)]]));
      return "The signal was sent.";
    },
  });
}

/** @param {Api.Wait} wait @param {Child} [first] Stands in for the button that approves or checks. */
export function waitButtons(wait, first) {
  const { signal } = wait, address = (/** @type {string} */ verb) => `${taskPath(wait.dag_id, wait.run_id, wait.task_id)}/${verb}?map_index=${wait.map_index}`;
  const check = async () => {
    await call("POST", address("check"));
    return "Checking now.";
  };
  return may("operator") && h(".buttons",
    first || (signal != null
      ? h("button.primary", { onclick: () => approve(signal, address("signal")) }, "Approve")
      : ["message", "receive"].includes(wait.kind) ? h("a.button", { href: dagLink(wait.dag_id, wait.run_id, null, { view: "progress" }) }, "Messages")
      : wait.kind !== "calls" && h("button", { onclick: action(check) }, "Check now")),
    h("button", { onclick: () => cancelWait(wait) }, "Cancel"));
}
