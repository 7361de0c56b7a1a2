// People's notes: the list of all, and the button and the box that runs and tasks have.

import { call, dagLink, get, runPath, taskLink, taskPath } from "../api.js";
import { h } from "../dom.js";
import { dialog, field, FieldError } from "../form.js";
import { ago, none, taskName } from "../format.js";
import { dagFilter, listPage } from "../list.js";
import { scan } from "../scan.js";
import { empty } from "../widgets.js";
import { may } from "./session.js";

/**
 * @import {Route} from "../api.js"
 * @typedef {Pick<Api.Run, "note" | "note_author" | "note_written_at">} Noted
 */

export const title = "Notes";

/** @param {Route} route @returns {Promise<Api.Notes>} */
export const load = (route) => scan("notes", "notes", { search: route.query.q, dag_id: route.query.dag }, route);

/** @param {Api.Notes} page @param {Route} route */
export function view(page, route) {
  const rows = page.notes.map(({ dag_id: dag, run_id: run, task_id: task, map_index: index, ...note }) => h("tr",
    h("td.wide", h(".written", note.text)),
    h("td", h("a.name.clipped.short", { href: task ? taskLink(dag, run, task, index) : dagLink(dag, run) }, task ? `${dag} · ${taskName(task, index)}` : dag), h(".faint.clipped.short", { title: run }, run)),
    h("td", note.author ? h("span.clipped.short", note.author) : none()), h("td", ago(note.written_at)),
    h("td.narrow", h(".buttons", noteButton(note.text, dag, run, task ?? "", index, "Edit")))));
  return listPage({
    title, route, page, rows, filters: dagFilter(route), headings: ["Note", "About", "By", "Written", ""],
    nothing: empty("No notes", "Open a run or a task to leave a note for whoever looks at it next."),
  });
}

/** Without a person's note, `note` holds a run's reason or what a task said of itself. @param {Noted | null | undefined} one */
export const noteOn = (one) => (one?.note_written_at && one.note) || "";

/** @param {Noted | null | undefined} one */
export const noteBox = (one, looks = "") => one?.note_written_at &&
  h("p.notice.note", { class: looks, tabindex: 0 }, one.note, h("span.faint", " — ", one.note_author && `${one.note_author}, `, ago(one.note_written_at)));

/** With no task, it is the run's. @param {string} text @param {string} dag @param {string} run */
export const noteButton = (text, dag, run, task = "", index = -1, label = "Note") =>
  may("operator") && h("button", { onclick: () => edit(text, dag, run, task, index) }, label);

/** @param {string} seen @param {string} dag @param {string} run @param {string} task @param {number} index */
function edit(seen, dag, run, task, index) {
  dialog({
    title: `Note on ${task ? taskName(task, index) : "the run"}`, verb: "Save",
    body: field("Note", h("textarea", { name: "note", rows: 5, maxlength: 1000, value: seen }), "Everyone who can see the run can read it. Leave it empty to remove it."),
    async submit({ note }) {
      if (note.value === seen) return;
      /** @type {Api.Notes} */
      const { notes } = await get("notes", { dag_id: dag, run_id: run, limit: 1000 });
      const latest = notes.find((one) => (one.task_id ?? "") === task && one.map_index === index);
      if (latest && latest.text !== seen) {
        seen = latest.text;
        throw new FieldError(note, `${latest.author ?? "Someone"} has meanwhile written "${seen}". Save again to replace that.`);
      }
      await call("PATCH", task ? `${taskPath(dag, run, task)}/${index}` : runPath(dag, run), { note: note.value });
    },
  });
}
