// Declared limits, and the keys of one: who holds its slots, and who waits.

import { call, dagLink, get, path } from "../api.js";
import { h } from "../dom.js";
import { dialog } from "../form.js";
import { ago, count, none, number } from "../format.js";
import { listPage, paging } from "../list.js";
import { empty } from "../widgets.js";
import { back, dagLinks, gauge } from "./parts.js";
import { may } from "./session.js";

/** @import {Route} from "../api.js" */

export const title = "Limits";

/** @param {Route} route @returns {Promise<[Api.Limits, Api.LimitKeys | null]>} */
export function load(route) {
  const [name] = route.steps, asked = { search: route.query.q, ...paging(route) };
  return Promise.all([get("limits", name ? { search: name, limit: 1000 } : asked), name ? get(path`limits/${name}/keys`, asked) : null]);
}

/** @param {Api.Limit} limit */
const terms = (limit) => [limit.slots !== null && `${count(limit.slots, limit.applies_to)} at once`, ...limit.rates.map((rate) => `${rate.replace("/", ` ${limit.applies_to} starts/`)}`)].filter(Boolean).join(", ");

/** @param {[Api.Limits, Api.LimitKeys | null]} loaded @param {Route} route */
export function view([page, keys], route) {
  if (keys) return keysOf(page.limits.filter((one) => one.name === route.steps[0]), keys, route);
  const rows = page.limits.map((one) => h("tr",
    h("td.wide", h("a.name.clipped", { href: path`#/limits/${one.name}` }, one.name)),
    h("td", terms(one)), h("td", dagLinks(one.dag_ids)), h("td", number(one.keys))));
  return listPage({
    title, route, page, rows, headings: ["Limit", "For each key", "Declared by", "Keys in use"],
    nothing: empty("No limits", "Give a DAG or a task ", h("code", "limits=[Limit(...)]"), " to bound its slots or its rate for each customer, host or other key."),
  });
}

/** @param {Api.Limit[]} limits One for tasks, one for runs, or both. @param {Api.LimitKeys} page @param {Route} route */
function keysOf(limits, page, route) {
  const [name] = route.steps;
  const rows = page.keys.map((one) => {
    const slots = limits.find((limit) => limit.applies_to === one.applies_to)?.slots;
    const shownKey = one.key ? h("code.name.clipped", { title: one.key }, one.key) : h("span.faint", one.key === null ? "A key from before the restart" : "No key");
    return h("tr", { key: `${one.applies_to} ${one.id}` },
      h("td.wide", shownKey, one.dag_id && h("a.clipped", { href: dagLink(one.dag_id, one.run_id, one.task_id) }, [one.dag_id, one.task_id, one.run_id].filter(Boolean).join(" · "))),
      h("td", slots ? gauge(one.used, slots, "Slots in use") : number(one.used)),
      h("td", one.waiting ? h("b", count(one.waiting, one.applies_to)) : none()),
      h("td", one.closed_until ? [h("span.tag", { class: one.resting ? "warning" : "" }, one.resting ? "resting" : "rate used up"), " opens ", ago(one.closed_until)] : none()),
      h("td.narrow", one.resting && may("operator") && h(".buttons", h("button", { onclick: () => endRest(name, one) }, "End the rest"))));
  });
  return [h(".page.above", back("#/limits", "Limits"), limits.map((limit) => h(".titled", h("b", name), h("span", `For each key: ${terms(limit)}.`), dagLinks(limit.dag_ids)))), listPage({
    title: "Keys", route, page, rows,
    notices: page.total_entries_limit !== undefined && h("p.notice", "There are very many keys, so only the oldest were looked at. Search for a whole key to find any."),
    headings: ["Key, and its first in line", "In use", "Waiting", "Starts", ""],
    nothing: empty("No key is in use", "A key is listed while something runs or waits under it."),
  })];
}

/** @param {string} name @param {Api.LimitKey} key */
function endRest(name, key) {
  dialog({
    title: "End the rest", verb: "End the rest",
    body: h("p", "A task raised ", h("code", "RetryAfter"), ", usually because a service asked it to wait. The work that waits for this key starts at once."),
    submit: () => call("DELETE", path`limits/${name}/keys/${key.id}/rest`),
  });
}
