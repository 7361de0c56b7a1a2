// Small parts that several pages use.

import { here, refresh } from "./api.js";
import { find, h } from "./dom.js";

/** @import {Child} from "./dom.js" */

/** A heading of "" is that of a column of buttons. @param {Child[]} headings @param {Child} rows */
export function table(headings, rows) {
  const body = h("tbody", rows);
  // For narrow screens, which show no row of headings.
  for (const row of body.children) {
    const cells = row.tag === undefined ? [] : row.children.filter((cell) => cell.tag !== undefined);
    if (cells.length !== headings.length) continue;
    cells.forEach((cell, at) => typeof headings[at] === "string" && (cell.props = { ...cell.props, "data-heading": headings[at] }));
  }
  return h(".table-box", { tabindex: 0 }, h("table", h("thead", h("tr", headings.map((text) => h("th", { scope: "col" }, text || h("span.unseen", "Actions"))))), body));
}

/** @param {string} title @param {Child[]} advice */
export const empty = (title, ...advice) => h(".empty", h("h2", title), h("p", advice));

/** What stands in place of a part that could not be drawn. @param {unknown} error */
export const drawingFault = (error) =>
  h("p.notice.problem.banner", { role: "alert" }, `This could not be drawn, which is a fault in aioflow: ${error}`);

/** Names with their values. A pair that is false is left out. @param {(Child[] | false | null | undefined)[]} pairs */
export const facts = (pairs) => h("dl.facts", pairs.map((pair) => pair && h("div", h("dt", pair[0]), h("dd", pair[1]))));

/** @param {string} html */
export const markdown = (html) => h(".prose", { html });

/**
 * Links that set one name of the query, and go back to the first page. A value of null is the default.
 * @param {string} label @param {string} name @param {string | null | undefined} current
 * @param {(string | null)[][]} options Each is a value and its text. @param {string} offsetName
 */
export const choices = (label, name, current, options, offsetName = "offset") =>
  h("nav.choices", { "aria-label": label }, options.map(([value, text]) =>
    h("a", { href: here({ [name]: value, [offsetName]: null }), "aria-current": (current ?? null) === value && "true" }, text)));

/** @param {string} text */
export function toast(text, isProblem = false) {
  const note = document.createElement("div");
  note.className = isProblem ? "toast problem" : "toast";
  note.textContent = text;
  find("#toasts").append(note);
  setTimeout(() => note.remove(), isProblem ? 9000 : 3000);
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * A click handler that does something, says any text that this gives, and shows the result. A double click does it once.
 * @param {() => unknown} work
 */
export const action = (work) => async (/** @type {MouseEvent | void} */ event) => {
  if (event && event.detail > 1) return;
  try {
    const said = await work();
    if (typeof said === "string") toast(said);
  } catch (error) {
    toast(messageOf(error), true);
  }
  refresh();
};
