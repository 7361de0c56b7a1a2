// The processes that lead, stand by or run tasks.

import { get } from "../api.js";
import { h } from "../dom.js";
import { ago, count, number } from "../format.js";
import { listPage, paging } from "../list.js";
import { empty } from "../widgets.js";
import { gauge } from "./parts.js";

/** @import {Route} from "../api.js" */

export const title = "Processes";

/** The state of a task that lends each its colour and its sign. @type {Record<string, string>} */
const LOOKS = { up: "success", stopping: "restarting", silent: "failed" };

/** @param {Route} route @returns {Promise<Api.Processes>} */
export const load = (route) => get("processes", { search: route.query.q, ...paging(route) });

/** @param {Api.Processes} page @param {Route} route */
export function view(page, route) {
  const rows = page.processes.map((one) => h("tr", { key: one.id },
    h("td.narrow", h("span.badge", { class: `s-${LOOKS[one.state]}` }, h("i.mark"), one.state)),
    h("td.wide", h(".titled", h("span.name.clipped", one.host), h("span.faint", `pid ${one.pid}`), h("span.tag", one.role)),
      h(".faint", `aioflow ${one.version} · ${count(one.dags, "DAG")}`, one.resources.length > 0 && ` · resources: ${one.resources.join(", ")}`),
      one.problem && h("p.notice.problem", one.problem)),
    h("td", one.works ? gauge(one.running, one.parallelism, "Tasks that it runs") : h("span.faint", one.running ? number(one.running) : "Takes no tasks")),
    h("td", h("span.clipped.short", one.queues.join(", ") || "All")),
    h("td", ago(one.started_at)), h("td", ago(one.seen_at))));
  return listPage({
    title, route, page, rows, headings: ["State", "Process", "Running", "Queues", "Started", "Last heard"],
    nothing: empty("No engine is running", "No task runs until one does. Start ", h("code", "aioflow serve"), " on this home."),
  });
}
