// Lists. Their search, filters and page are kept in the address, so a link shows what its sender saw.

import { get, here } from "./api.js";
import { h, render } from "./dom.js";
import { dialog } from "./form.js";
import { count, inAll, inUtc, number } from "./format.js";
import { may } from "./pages/session.js";
import { empty, table } from "./widgets.js";

/**
 * @import {Query, Route} from "./api.js"
 * @import {Child, Props} from "./dom.js"
 * @import {Inputs} from "./form.js"
 * @typedef {{total_entries: number, total_entries_limit?: number, next_scan?: string, isLooking?: boolean}} Counted
 * @typedef {{many: number, isCounting: boolean}} Tally
 */

export const PAGE_SIZE = 50;
const LARGEST_PAGE = 1000;
// A dry run may load each run that it counts, so it is made for only so many.
const DRY_RUN = 200;
// What the address of a list holds besides its filters.
const NOT_FILTERS = ["offset", "view"];

/** @param {Route} route */
export const offsetOf = (route, name = "offset") => Math.max(0, parseInt(route.query[name] ?? "") || 0);
/** @param {Route} route */
export const paging = (route) => ({ limit: PAGE_SIZE, offset: offsetOf(route) });
/** @param {Route} route */
export const isFiltered = (route) => Object.keys(route.query).some((name) => !NOT_FILTERS.includes(name));
/** @param {Route} route */
export const unfiltered = (route) => here(Object.fromEntries(Object.keys(route.query).map((name) => [name, name === "view" ? route.query.view : null])));
/** @param {Query} changes */
const narrowed = (changes) => here({ ...changes, offset: null });

/**
 * What the controls below have put in the address, as parameters of a call.
 * @param {Route} route @param {string} date The field that the dates are about, such as `logical_date`.
 */
export function filtersOf({ query }, date) {
  return { search: query.q, label: labelsIn(query.label), [`${date}_gte`]: dayStart(query.since, 0), [`${date}_lt`]: dayStart(query.until, 1) };
}

const labelsIn = (text = "") => text.split(/,\s*(?=[^,=]+=)/).filter(Boolean);

/** In the zone that the pages show. What is no date is passed on, for the server to refuse. @param {string | undefined} day @param {number} later */
function dayStart(day, later) {
  const date = new Date(`${day}T00:00${inUtc() ? "Z" : ""}`);
  if (!day || Number.isNaN(date.getTime())) return day;
  if (inUtc()) date.setUTCDate(date.getUTCDate() + later);
  else date.setDate(date.getDate() + later);
  return date.toISOString();
}

/** A box that shows one name of the query, unless someone is typing in it. @param {Route} route @param {string} name @param {Props} props */
const box = (route, name, props) => h("input", {
  maxlength: 250, autocomplete: "off", ...props,
  drawn: (/** @type {HTMLInputElement} */ input) => input === document.activeElement || (input.value = route.query[name] ?? ""),
});

/** A box that takes effect once it is left, or on Enter. @param {Route} route @param {string} name @param {Props} props */
const filterBox = (route, name, props) =>
  box(route, name, { ...props, onchange: ({ target }) => target.reportValidity() && (location.hash = narrowed({ [name]: target.value.trim() })) });

/** @param {string} label @param {Route} route */
export const searchBox = (label, route, name = "q") => box(route, name, {
  class: "search", type: "search", placeholder: label, "aria-label": label,
  oninput: ({ target }) => location.replace(name === "q" ? narrowed({ q: target.value }) : here({ [name]: target.value })),
});

/** It sets `dag`, and suggests ids. @param {Route} route */
export function dagFilter(route) {
  const suggest = async (/** @type {{target: HTMLInputElement}} */ { target }) => {
    /** @type {Api.Dags | null} */
    const found = await get("dags", { search: target.value, exclude_stale: false, recent_runs: 0, limit: 20 }).catch(() => null);
    if (found && target.list) render(target.list, found.dags.map((dag) => h("option", { value: dag.dag_id })));
  };
  return [
    filterBox(route, "dag", { class: "filter", placeholder: "Any DAG", "aria-label": "Of the DAG", list: "dag-ids", onfocus: suggest, oninput: suggest }),
    h("datalist", { id: "dag-ids" }),
  ];
}

/** @param {Route} route */
export const labelFilter = (route) => filterBox(route, "label", {
  class: "filter", placeholder: "label=value", "aria-label": "With the labels", pattern: "[^=]+=.*", title: "Such as customer=acme, region=eu",
});

/** The first and the last day. @param {Route} route @param {string} what */
export const dateFilter = (route, what) => h(".dates",
  h("span.faint", what),
  filterBox(route, "since", { type: "date", min: "1000-01-01", max: "9999-12-30", "aria-label": `${what}, from` }),
  h("span.faint", "to"),
  filterBox(route, "until", { type: "date", min: "1000-01-01", max: "9999-12-30", "aria-label": `${what}, until` }));

/** @param {Route} route @param {string} label @param {string} name @param {string[][]} options Each is a value and its text. */
export const menuFilter = (route, label, name, options) => h("select", {
  "aria-label": label, onchange: ({ target }) => (location.hash = narrowed({ [name]: target.value })),
  drawn: (/** @type {HTMLSelectElement} */ select) => (select.value = route.query[name] ?? ""),
}, options.map(([value, text]) => h("option", { value }, text)));

/** @param {string} label @param {string} name @param {number | null} to @param {boolean} isEnabled */
export const pageLink = (label, name, to, isEnabled) =>
  isEnabled ? h("a.button", { href: here({ [name]: to }) }, label) : h("button", { disabled: true }, label);

/** @param {Route} route @param {number} shown @param {Counted} page */
export function pager(route, shown, { total_entries: total, total_entries_limit: capped, next_scan: hasMore }, name = "offset") {
  const offset = offsetOf(route, name);
  if (!offset && shown >= total && !hasMore) return null;
  return h("nav.pager", { "aria-label": "Pages" },
    h("span.faint", shown ? `${number(offset + 1)}–${number(offset + shown)} of ${inAll(total, capped)}` : `${number(total)} in all`),
    pageLink("Previous", name, Math.max(0, Math.min(offset, total) - PAGE_SIZE) || null, offset > 0),
    pageLink("Next", name, offset + shown, offset + shown < total || Boolean(hasMore)));
}

/**
 * A whole page that lists something.
 * @param {object} list
 * @param {string} list.title
 * @param {Route} list.route
 * @param {Counted} list.page The server's reply.
 * @param {Child} [list.tools] Beside the title.
 * @param {Child} [list.filters] After the search box.
 * @param {Child} [list.actions] On all that match. They are offered once the list is filtered.
 * @param {Child} [list.notices]
 * @param {Child[]} list.headings
 * @param {Child[]} list.rows
 * @param {Child} list.nothing Shown if there is none at all.
 */
export function listPage({ title, route, page, tools, filters, actions, notices, headings, rows, nothing }) {
  const isNarrowed = isFiltered(route), { total_entries: total, isLooking } = page;
  const plural = /^.[a-z]/.test(title) ? title.toLowerCase() : title;
  return h(".page",
    h(".heading", h(route.dag ? "h2" : "h1", `${title} `, h("span.faint", inAll(total, page.total_entries_limit || Boolean(page.next_scan)))), tools),
    h(".filters", { role: "search" }, searchBox(`Search ${plural}`, route), filters,
      isNarrowed && h("a", { href: unfiltered(route) }, "Remove the filters"),
      h(".buttons.grow", isNarrowed && total > 0 && may("operator") && actions)),
    notices,
    isLooking && h("p.notice.looking", { role: "status" }, `Still looking. There are very many ${plural}, and more may match.`),
    rows.length ? table(headings, rows)
      : isLooking ? empty("Nothing found so far")
      : total ? empty("This page is past the end", h("a", { href: narrowed({}) }, "Go to the first page."))
      : isNarrowed ? empty("Nothing matches") : nothing,
    !isLooking && pager(route, rows.length, page));
}

/**
 * A button that does something to all that a list's filters match, once it has said how many those are.
 * @param {object} change
 * @param {string} change.verb @param {string} change.noun @param {string} change.past Such as "Cancelled".
 * @param {Child} [change.body] @param {boolean} [change.danger]
 * @param {(inputs: Inputs, isDryRun: boolean) => Promise<number>} change.apply Gives how many it changes.
 * @param {() => AsyncGenerator<Tally, void>} [change.tally] For a list that may be too long for a dry run.
 */
export const forAll = ({ verb, noun, past, body, danger, apply, tally }) => h("button", {
  onclick: () => dialog({
    title: `${verb} every ${noun} that matches`, verb, body, danger,
    async preview(inputs) {
      const later = tally?.(), first = (await later?.next())?.value;
      if (later && first && (first.isCounting || first.many > DRY_RUN)) return { shown: runningCount(noun, first, later), ready: true };
      const many = first?.many === 0 ? 0 : await apply(inputs, true);
      return { shown: h("p.notice", many ? `This applies to ${count(many, noun)}, on this page and all the others.` : `It applies to no ${noun} that matches.`), ready: many > 0 };
    },
    submit: async (inputs) => `${past} ${count(await apply(inputs, false), noun)}.`,
  }),
}, `${verb} all that match`);

/** It goes on counting for as long as it is shown. @param {string} noun @param {Tally} first @param {AsyncGenerator<Tally, void>} later */
function runningCount(noun, first, later) {
  async function drawn(/** @type {HTMLElement} */ notice, /** @type {boolean} */ isNew) {
    if (!isNew) return;
    const say = (/** @type {Tally} */ { many, isCounting }) => {
      notice.ariaBusy = String(isCounting);
      notice.textContent = isCounting ? `Still counting: ${count(many, noun)} so far. This takes every one that matches.`
        : `The filters match ${count(many, noun)}, on this page and all the others.`;
    };
    say(first);
    try {
      for await (const counted of later) {
        if (!notice.isConnected) break;
        say(counted);
      }
    } catch {
      notice.ariaBusy = "false";
      notice.textContent = "The count could not be finished. This takes every one that matches.";
    }
  }
  return h("p.notice", { key: `count ${performance.now()}`, drawn });
}

/**
 * An `apply` for a list whose entries are changed one by one. It changes just those that it has counted.
 * @template T
 * @param {(page: {limit: number, offset: number}) => Promise<T[]>} read @param {(entry: T, inputs: Inputs) => Promise<unknown>} change
 */
export function oneByOne(read, change) {
  /** @type {T[]} */
  let left = [];
  return async (/** @type {Inputs} */ inputs, /** @type {boolean} */ isDryRun) => {
    if (isDryRun) {
      const found = [];
      for (let offset = 0; offset === found.length; offset += LARGEST_PAGE) found.push(...await read({ limit: LARGEST_PAGE, offset }));
      left = found;
    }
    const many = left.length;
    // After a refusal, trying again goes on from there.
    if (!isDryRun) for (; left.length; left.shift()) await change(left[0], inputs);
    return many;
  };
}
