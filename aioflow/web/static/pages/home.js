// The front page: what needs a person, grouped by cause, beside the throughput and the age of the queue.

import { adopt } from "../actions.js";
import { call, dagLink, get, getSeldom, here, path, withQuery } from "../api.js";
import { h } from "../dom.js";
import { dialog } from "../form.js";
import { ago, count, mark, number } from "../format.js";
import { isFiltered, pager, paging, searchBox, unfiltered } from "../list.js";
import { action, choices, empty } from "../widgets.js";
import { queueAge, throughput } from "./activity.js";
import { may } from "./session.js";

/** @import {Route} from "../api.js" */

export const title = "Home";

const PERIODS = [["1h", "Hour"], [null, "Day"], ["7d", "Week"]];
const SHOWN_AT_FIRST = 3;
/** `state` lends its colour and its sign. @type {Record<string, {name: string, state: string, noun: string}>} */
const KINDS = {
  broken: { name: "Broken", state: "failed", noun: "" },
  failed: { name: "Failed", state: "failed", noun: "run" },
  late: { name: "Late", state: "up_for_retry", noun: "run" },
  held: { name: "Held", state: "upstream_failed", noun: "run" },
  stuck: { name: "Stuck", state: "queued", noun: "" },
  asking: { name: "Asking", state: "awaiting_input", noun: "task" },
};

/** @param {Route} route */
const periodOf = (route) => route.query.view ?? "24h";

/** @param {Route} route @returns {Promise<[Api.Concerns, Api.Steps]>} */
export const load = (route) => Promise.all([
  get("attention", { period: periodOf(route), search: route.query.q, kind: route.query.kind, ...paging(route) }),
  getSeldom("attention/activity", { period: periodOf(route) }),
]);

/** @param {[Api.Concerns, Api.Steps]} loaded @param {Route} route */
export function view([page, { steps }], route) {
  const nothing = isFiltered(route)
    ? empty("Nothing matches", h("a", { href: unfiltered(route) }, "Remove the filters."))
    : empty("Nothing needs you", "Failed, late, held and stuck work appears here, grouped by its cause. ", h("a", { href: "#/dags" }, "See all DAGs."));
  return h(".page",
    h(".heading", h("h1", "What needs me?"), searchBox("Search causes", route), choices("Period", "view", route.query.view, PERIODS)),
    h("nav.tiles", { "aria-label": "Kinds of trouble" }, Object.keys(KINDS).map((kind) => tile(kind, page, route))),
    h(".overview",
      h(".stack",
        page.concerns.length ? page.concerns.map((one) => concern(one, route)) : h(".card", nothing),
        pager(route, page.concerns.length, page)),
      h(".stack", throughput(steps), queueAge(steps))));
}

/** @param {string} kind @param {Api.Concerns} page @param {Route} route */
function tile(kind, page, route) {
  const { name, state } = KINDS[kind], many = page.kinds[kind] ?? 0, isChosen = route.query.kind === kind;
  return h("a.tile", { class: many ? `s-${state}` : "calm", href: here({ kind: isChosen ? null : kind, offset: null }), "aria-current": isChosen && "true" },
    h("b", number(many), page.capped_kinds.includes(kind) && "+"), h("span", many > 0 && mark(state), name));
}

/** @param {Api.Concern} one @param {Route} route */
function concern(one, route) {
  const { name, state, noun } = KINDS[one.kind], [first] = one.affected, rest = one.affected.slice(SHOWN_AT_FIRST);
  const extent = first && `${one.capped ? "At least " : ""}${noun ? count(one.count, noun) : `${number(one.count)} waiting`} in ${count(one.dag_count, "DAG")}`;
  const when = one.kind === "failed" ? [" · latest ", ago(one.latest)] : [" · began ", ago(one.since)];
  return h("section.card.concern", { key: one.id, class: `s-${state}` },
    h(".titled", h("span.badge", h("i.mark"), name), h("span.faint.grow", extent, one.since && when), remedy(one, route)),
    h("h2.wraps", { class: ["failed", "broken"].includes(one.kind) ? "error" : "" }, one.cause),
    first && examples(one.affected.slice(0, SHOWN_AT_FIRST)),
    rest.length > 0 && h("details", h("summary.faint", one.count > one.affected.length ? `The next ${rest.length}` : `${rest.length} more`), examples(rest)));
}

/** @param {Api.Affected[]} affected */
const examples = (affected) => h("ul", affected.map(({ dag_id: dag, run_id: run, task_id: task }) =>
  h("li", h("a.clipped", { href: dagLink(dag, run, task) }, h("b", dag), task && ` · ${task}`, run && h("span.faint", ` · ${run}`)))));

/** @param {Api.Concern} one @param {Route} route */
function remedy(one, route) {
  const dag = one.affected.at(0)?.dag_id, link = (/** @type {string} */ text, /** @type {string} */ href) => h("a.button", { href }, text);
  if (one.kind === "failed") return may("operator") && h("button", { onclick: () => runAgain(one, periodOf(route)) }, "Run again");
  if (one.kind === "held") return may("operator") && h("button", { onclick: action(async () => adopt(await get(path`dags/${dag ?? ""}`))) }, "Adopt");
  if (one.kind === "asking") return link("See the requests", withQuery("#/requests", { dag: one.dag_count === 1 ? dag : null }));
  if (one.kind !== "stuck") return one.kind === "broken" && one.cause.includes("does not load") && link("See the error", "#/dags");
  return one.cause.includes("the pool '") ? link("See the pools", "#/pools") : one.cause.includes("limit") && link("See the limits", "#/limits");
}

/** @param {Api.Concern} one @param {string} period */
function runAgain(one, period) {
  /** @param {boolean} isDryRun @returns {Promise<Api.RunCount>} */
  const clear = (isDryRun) => call("POST", path`attention/${one.id}/clear`, { period, dry_run: isDryRun });
  dialog({
    title: "Run the failed tasks again",
    verb: "Clear",
    body: [h("code", one.cause), h("p.faint", "The failed tasks, and those that they held up, are cleared. Their earlier tries and logs are kept.")],
    async preview() {
      const { runs } = await clear(true);
      return { ready: runs > 0, shown: h("p.notice", `This applies to ${count(runs, "run")}.`, one.capped && " There are more, which will be listed once these are cleared.") };
    },
    submit: async () => `Cleared ${count((await clear(false)).runs, "run")}.`,
  });
}
