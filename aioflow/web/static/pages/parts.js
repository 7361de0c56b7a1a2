// Small parts that several of these pages use.

import { dagLink, get } from "../api.js";
import { h, render } from "../dom.js";
import { field } from "../form.js";
import { none, number } from "../format.js";

const LINKED = 3;

/** A form's field `dag_id`, which suggests ids. @param {string} [value] */
export function dagField(value) {
  const suggest = async (/** @type {{target: HTMLInputElement}} */ { target }) => {
    /** @type {Api.Dags | null} */
    const found = await get("dags", { search: target.value, recent_runs: 0, limit: 20 }).catch(() => null);
    if (found && target.list) render(target.list, found.dags.map((dag) => h("option", { value: dag.dag_id })));
  };
  const props = { name: "dag_id", value, required: true, maxlength: 250, autocomplete: "off", list: "loaded-dags", "data-about": "no DAG" };
  return [field("DAG", h("input", { ...props, onfocus: suggest, oninput: suggest })), h("datalist", { id: "loaded-dags" })];
}

/** @param {string[]} ids */
export const dagLinks = (ids, most = LINKED) => (ids.length ? h(".titled.links",
  ids.slice(0, most).map((id) => h("a.tag.clipped.short", { href: dagLink(id) }, id)),
  ids.length > most && h("span.faint", { title: ids.slice(most).join(", ") }, `and ${number(ids.length - most)} more`)) : none());

/** So many of so many, as a bar and in words. @param {number} used @param {number} size @param {string} label */
export const gauge = (used, size, label) =>
  h(".titled.gauge", h("progress", { max: size || 1, value: String(used), "aria-label": label }), `${number(used)} of ${number(size)}`);

/** The way back from one entry to its list. @param {string} href @param {string} text */
export const back = (href, text) => h("a.back", { href }, `‹ ${text}`);
