// A task's durable calls: its steps, sleeps, receives and child runs. Each opens as a task does.

import { dagLink, get, taskLink, taskPath } from "../api.js";
import { h } from "../dom.js";
import { badge, span } from "../format.js";
import { offsetOf, PAGE_SIZE, pager } from "../list.js";
import { table } from "../widgets.js";

/** @import {Route} from "../api.js" */

const OFFSET = "steps_from";

/** A task of "~" is every task. @param {Route} route @returns {Promise<Api.DurableCalls>} */
export const loadSteps = (route, run = route.run, task = "~", index = -1) =>
  get(`${taskPath(route.dag, run, task)}/steps`, { map_index: index, limit: PAGE_SIZE, offset: offsetOf(route, OFFSET) });

/** @param {Api.DurableCalls} page @param {Route} route */
export function stepsTable(page, route, run = route.run) {
  const rows = page.steps.map((step) => h("tr",
    h("td.wide",
      h(".step", { style: `--depth:${step.depth}` },
        h("a.name", { href: taskLink(route.dag, run, step.task_id, -1, { view: route.query.view }) }, step.task_id),
        step.child ? h("div", "Child run ", h("a.child", { href: dagLink(step.child.dag_id, step.child.run_id) }, `${step.child.dag_id} · ${step.child.run_id}`))
          : step.what && h(".faint", step.what),
        step.error && h(".faint.clipped", { title: step.error }, step.error))),
    h("td", badge(step.state)),
    h("td", step.started_at && step.ended_at && span((Date.parse(step.ended_at) - Date.parse(step.started_at)) / 1000))));
  return [table(["Step", "State", "Duration"], rows), pager(route, rows.length, page, OFFSET)];
}
