// The audit trail: who changed what.

import { dagLink, here } from "../api.js";
import { h } from "../dom.js";
import { stateName, time } from "../format.js";
import { dagFilter, dateFilter, filtersOf, listPage } from "../list.js";
import { scan } from "../scan.js";
import { empty } from "../widgets.js";

/** @import {Route} from "../api.js" */

export const title = "Audit";
/** @type {Api.Role} */
export const role = "operator";

/** @param {Route} route @returns {Promise<Api.EventLogs>} */
export function load(route) {
  const { q, dag, who, did } = route.query, { at_gte: after, at_lt: before } = /** @type {import("../api.js").Query} */ (filtersOf(route, "at"));
  return scan("eventLogs", "event_logs", { search: q, dag_id: dag, owner: who, event: did, after, before }, route);
}

/** @param {Api.EventLogs} page @param {Route} route */
export function view(page, route) {
  const rows = page.event_logs.map((one) => h("tr", { key: one.event_log_id },
    h("td", time(one.when)),
    h("td", h("a.name.clipped.short", { href: here({ who: one.owner, offset: null }) }, one.owner), h(".faint", `${one.role} · ${one.via}`)),
    h("td.wide", h("a.name", { href: here({ did: one.event, offset: null }) }, stateName(one.event)),
      h(".faint", Object.entries(one.details).map(([name, value]) => (value === true ? stateName(name) : `${stateName(name)}: ${[value].flat().join(", ")}`)).join(" · "))),
    h("td", one.dag_id && [h("a.clipped.short", { href: dagLink(one.dag_id, one.run_id) }, one.dag_id), h(".faint.clipped.short", { title: one.run_id }, one.run_id)])));
  const { who, did } = route.query;
  return listPage({
    title: "Changes", route, page, rows,
    filters: [dagFilter(route), dateFilter(route, "Made"), who && h("span.tag.clipped.short", `by ${who}`), did && h("span.tag.clipped.short", stateName(did))],
    headings: ["When", "Who", "Did", "To"],
    nothing: empty("Nobody has changed anything", "Changes made through these pages, the REST API and the command line are listed here."),
  });
}
