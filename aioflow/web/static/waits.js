// Everything that parked tasks are waiting for.

import { endsAs, waitButtons } from "./actions.js";
import { call, taskLink, withQuery } from "./api.js";
import { h } from "./dom.js";
import { ago, count, number, taskName } from "./format.js";
import { dagFilter, dateFilter, filtersOf, forAll, labelFilter, listPage } from "./list.js";
import { answerButton } from "./requests.js";
import { scan, tally } from "./scan.js";
import { choices, empty } from "./widgets.js";

/** @import {Route} from "./api.js" */

export const title = "Waits";

/** @param {Route} route */
const chosen = (route) => ({ ...filtersOf(route, "since"), dag_id: route.query.dag, kind: route.query.kind });

/** @param {Api.Wait} wait */
const idOf = (wait) => `${wait.dag_id}/${wait.run_id}/${wait.task_id}/${wait.map_index}`;

/** @param {Route} route @returns {Promise<Api.Waits>} */
export const load = (route) => scan("waits", "waits", chosen(route), route, idOf);

/** @param {Api.Waits} page @param {Route} route */
export function view(page, route) {
  const rows = page.waits.map((wait) => h("tr", { key: idOf(wait) },
    h("td.wide",
      h(".awaited", h("span.tag", wait.kind), h("code", wait.what.startsWith(`${wait.kind} `) ? wait.what.slice(wait.kind.length + 1) : wait.what)),
      wait.last_answer && h(".faint.clipped", { title: wait.last_answer }, wait.last_answer, wait.checks > 0 && ` · ${count(wait.checks, "check")}`)),
    h("td",
      h("a.name.clipped.short", { href: taskLink(wait.dag_id, wait.run_id, wait.task_id, wait.map_index) }, taskName(wait.task_id, wait.map_index)),
      h(".faint.clipped.short", { title: wait.run_id }, `${wait.dag_id} · ${wait.run_id}`)),
    h("td", ago(wait.since)), h("td", ago(wait.next_check)), h("td", ago(wait.deadline)),
    h("td.narrow", waitButtons(wait, wait.kind === "input" && answerButton(wait)))));
  const byKind = Object.entries(page.kinds).map(([kind, many]) => [kind, !many ? kind : `${kind} ${number(many)}${page.capped_kinds.includes(kind) ? "+" : ""}`]);
  const change = async (/** @type {string} */ name, /** @type {object} */ body) => (await call("POST", withQuery(`waits/${name}`, chosen(route)), body)).waits;
  const matches = () => tally("waits", chosen(route));
  return listPage({
    title, route, page, rows,
    tools: (byKind.length > 0 || route.query.kind) && choices("Kind", "kind", route.query.kind, [[null, "All"], ...byKind]),
    filters: [dagFilter(route), labelFilter(route), dateFilter(route, "Since")],
    actions: [
      forAll({ verb: "Check", noun: "wait", past: "Checking", tally: matches, apply: (_, isDryRun) => change("check", { dry_run: isDryRun }) }),
      forAll({
        verb: "Cancel", noun: "wait", past: "Cancelled", danger: true, tally: matches, body: endsAs("Each task ends as"),
        apply: (inputs, isDryRun) => change("cancel", { new_state: inputs.state.value, dry_run: isDryRun }),
      }),
    ],
    headings: ["Waiting for, and the last answer", "Task", "Since", "Next check", "Times out", ""],
    nothing: empty("Nothing is waiting", "Sensors appear here while they wait for a file, a time, a reply, a row, a signal or a person."),
  });
}
