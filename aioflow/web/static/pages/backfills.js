// The backfills of all DAGs, with the form that starts one.

import { call, dagLink, get, getSeldom, path } from "../api.js";
import { h } from "../dom.js";
import { dialog, field, jsonIn } from "../form.js";
import { ago, badge, count, number, stamp } from "../format.js";
import { membersOf, objectOf } from "../json.js";
import { dagFilter, forAll, listPage, oneByOne, paging } from "../list.js";
import { choices, empty } from "../widgets.js";
import { dagField } from "./parts.js";
import { may } from "./session.js";

/**
 * @import {Route} from "../api.js"
 * @import {Inputs} from "../form.js"
 */

export const title = "Backfills";

const STATES = [[null, "All"], ["running", "Running"], ["success", "Success"], ["failed", "Failed"], ["cancelled", "Cancelled"]];
const REPROCESS = [["none", "Leave them"], ["failed", "Run the failed ones again"], ["completed", "Run all the finished ones again"]];
// Each of these asks the leader.
const EXPLAINED = 5;

/** @param {Route} route */
const chosen = ({ query }) => ({ search: query.q, dag_id: query.dag, state: query.state, order_by: "-id" });

/** @param {Route} route */
export async function load(route) {
  /** @type {Api.Backfills} */
  const page = await get("backfills", { ...chosen(route), ...paging(route) });
  const running = page.backfills.filter((one) => one.progress.state === "running").slice(0, EXPLAINED);
  /** @type {(Api.Why | null)[]} */
  const reasons = await Promise.all(running.map((one) => getSeldom(path`backfills/${one.id}/why`).catch(() => null)));
  return { page, why: new Map(running.map((one, at) => [one.id, reasons[at]?.why])) };
}

/** @param {Awaited<ReturnType<typeof load>>} loaded @param {Route} route */
export function view({ page, why }, route) {
  const rows = page.backfills.map((one) => {
    const { state, total, running, success, failed, skipped, reason } = one.progress, done = success + failed + skipped;
    const remark = reason || why.get(one.id);
    return h("tr", { key: one.id },
      h("td.narrow", state === "cancelled" ? h("span.badge.s-skipped", h("i.mark"), state) : badge(state)),
      h("td.wide", h("a.name.clipped", { href: runsLink(one) }, one.dag_id), remark && h(".faint", remark)),
      h("td", day(one.from_date), h(".faint", `to ${day(one.to_date)}`)),
      h("td", h(".titled", h("progress", { max: total, value: String(done), "aria-label": "Runs that are done" }), `${number(done)} of ${number(total)}`),
        h(".faint", Object.entries({ running, failed, skipped }).filter(([, many]) => many).map(([name, many]) => `${number(many)} ${name}`).join(" · "))),
      h("td", ago(one.created_at)),
      h("td.narrow", may("operator") && h(".buttons",
        state === "running" && h("button", { "aria-label": `Cancel the backfill of ${one.dag_id}`, onclick: () => cancel(one) }, "Cancel"),
        ["failed", "cancelled"].includes(state) && h("button", { "aria-label": `Repeat the backfill of ${one.dag_id}`, onclick: () => start(one.dag_id, one) }, "Repeat"))));
  });
  const allRunning = async (/** @type {object} */ part) => /** @type {Api.Backfills} */ (await get("backfills", { ...chosen(route), state: "running", ...part })).backfills;
  return listPage({
    title, route, page, rows,
    tools: [choices("State", "state", route.query.state, STATES), may("operator") && h("button.primary", { onclick: () => start(route.query.dag) }, "Start a backfill")],
    filters: dagFilter(route),
    actions: (route.query.state ?? "running") === "running" && forAll({
      verb: "Cancel", noun: "running backfill", past: "Cancelled", danger: true, apply: oneByOne(allRunning, (one) => call("PUT", path`backfills/${one.id}/cancel`)),
    }),
    headings: ["State", "DAG", "Logical dates", "Runs", "Started", ""],
    nothing: empty("No backfills", "A backfill makes a DAG's runs for a range of past dates."),
  });
}

/** @param {string} moment */
const day = (moment) => stamp(moment).replace(" 00:00:00", "");
/** @param {Api.Backfill} one */
const runsLink = (one) => dagLink(one.dag_id, null, null, { view: "runs", since: stamp(one.from_date).slice(0, 10), until: stamp(one.to_date).slice(0, 10) });

/** @param {Api.Backfill} one */
function cancel(one) {
  dialog({
    title: `Cancel the backfill of ${one.dag_id}`, verb: "Cancel the backfill", danger: true,
    body: h("p", "It makes no more runs, and those that are running are cancelled."),
    submit: () => call("PUT", path`backfills/${one.id}/cancel`),
  });
}

/** @param {string} [dag] @param {Api.Backfill} [earlier] Its conf is not carried over, since secrets in that are masked. */
function start(dag, earlier) {
  /** @param {Inputs} inputs @param {string} address */
  const send = (inputs, address) => call("POST", address, objectOf([["dag_run_conf", jsonIn(inputs.dag_run_conf)], ...membersOf({
    dag_id: inputs.dag_id.value.trim(), from_date: `${inputs.from_date.value}Z`, to_date: `${inputs.to_date.value}Z`,
    reprocess_behavior: inputs.reprocess_behavior.value, max_active_runs: inputs.max_active_runs.valueAsNumber || null,
  })]));
  const date = (/** @type {"from_date" | "to_date"} */ name) => h("input", { name, type: "datetime-local", step: 1, required: true, value: earlier?.[name].slice(0, 19) });
  const hadConf = Object.keys(earlier?.dag_run_conf ?? {}).length > 0;
  dialog({
    title: "Start a backfill", verb: "Start",
    body: [
      dagField(dag),
      field("First logical date (UTC)", date("from_date")),
      field("Last logical date (UTC)", date("to_date"), "It is included."),
      field("Dates that have a run", h("select", { name: "reprocess_behavior", value: earlier ? "failed" : "none" }, REPROCESS.map(([value, text]) => h("option", { value }, text)))),
      h("details", { open: hadConf }, h("summary", "More options"), h(".fields",
        field("Runs at once", h("input", { name: "max_active_runs", type: "number", min: 1, placeholder: "As the DAG allows", value: earlier?.max_active_runs })),
        field("Conf", h("textarea", { name: "dag_run_conf", rows: 3, placeholder: '{"full": true}' }), hadConf ? "The earlier backfill had a conf. Give it again if the new runs need it." : "A JSON object."))),
    ],
    async preview(inputs) {
      if (![inputs.dag_id, inputs.from_date, inputs.to_date].every((control) => control.value)) return { ready: true };
      /** @type {Api.PlannedRuns} */
      const { backfills: planned, total_entries: total } = await send(inputs, "backfills/dry_run");
      const first = planned.at(0);
      return { ready: total > 0, shown: h("p.notice", total ? [`This starts ${count(total, "run")}`, first && `, from ${day(first.logical_date)} on`, "."] : "That range has no run to make.") };
    },
    submit: async (inputs) => `Backfill ${(await send(inputs, "backfills")).id} has started.`,
  });
}
