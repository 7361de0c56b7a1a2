// What tasks ask of people: the list, a task's own request, and the form that answers one.

import { endsAs } from "./actions.js";
import { call, get, here, runPath, taskLink, taskPath } from "./api.js";
import { h, render } from "./dom.js";
import { dialog, field, FieldError, option } from "./form.js";
import { ago, none, stamp, taskName } from "./format.js";
import { membersOf, objectOf, parse } from "./json.js";
import { dagFilter, dateFilter, filtersOf, forAll, labelFilter, listPage, oneByOne } from "./list.js";
import { may } from "./pages/session.js";
import { paramFields } from "./params.js";
import { scan } from "./scan.js";
import { action, choices, empty, facts, markdown } from "./widgets.js";

/**
 * @import {Query, Route} from "./api.js"
 * @typedef {Api.Details["signed_in_as"]} User
 * @typedef {{options?: unknown, params?: Record<string, unknown>}} Suggestion
 */

const REMEMBERED_USER = "aioflow.user";
/** The routes whose link to a form has been followed. @type {WeakSet<Route>} */
const followed = new WeakSet();

export const title = "Requests";

/** @param {Route} route */
const listPath = (route) => `${runPath(route.query.dag ?? "~", "~")}/hitlDetails`;
/** @param {Route} route @param {Query} query @returns {Promise<Api.Details>} */
const read = (route, query) => get(listPath(route), { ...filtersOf(route, "created_at"), ...query });

/** @param {Route} route @returns {Promise<Api.Details>} */
export const load = (route) => scan(listPath(route), "hitl_details", {
  ...filtersOf(route, "created_at"), ...(route.query.show === "all" ? { order_by: "-created_at" } : { request_state: "waiting" }),
}, route, (/** @type {Api.Detail} */ { task_instance: of, request_number: number }) => [of.dag_id, of.dag_run_id, of.task_id, of.map_index, number].join("/"));

/** A task's latest request, if it has made any. @param {string} dag @param {string} run @param {string} task @param {number} index */
export async function latestOf(dag, run, task, index) {
  /** @type {Api.Details} */
  const page = await get(`${runPath(dag, run)}/hitlDetails`, { task_id: task, map_index: index, order_by: "-created_at", limit: 1 });
  return page.hitl_details.length ? { request: page.hitl_details[0], user: page.signed_in_as } : null;
}

/** @param {Api.Detail} request */
const instancePath = ({ task_instance: task }) => `${taskPath(task.dag_id, task.dag_run_id, task.task_id)}/${task.map_index}`;

/** @param {Api.Details} page @param {Route} route */
export function view(page, route) {
  const all = route.query.show === "all";
  const rows = page.hitl_details.map((request) => {
    const { dag_id: dag, dag_run_id: run, task_id: task, map_index: index } = request.task_instance;
    const waiting = request.request_state === "waiting";
    return h("tr", { key: `${dag}/${run}/${task}/${index}/${request.request_number}` },
      h("td.wide", h(".name.clipped", { title: request.subject }, request.subject),
        h(".faint.clipped", waiting ? request.options.slice(0, 20).join(" · ") : outcome(request)), valuesGiven(request)),
      h("td", h("a.name.clipped.short", { href: taskLink(dag, run, task, index) }, taskName(task, index)),
        h(".faint.clipped.short", { title: run }, `${dag} · ${run}`)),
      h("td", request.assigned_users.length ? h(".clipped.short", request.assigned_users.map((one) => one.name).join(", ")) : none()),
      h("td", ago(request.created_at)),
      h("td", ago(waiting ? request.deadline : null)),
      h("td.narrow", h(".buttons", waiting && opener(request, page.signed_in_as))));
  });
  return listPage({
    title, route, page, rows,
    tools: choices("Show", "show", all ? "all" : null, [[null, "Waiting"], ["all", "All"]]),
    filters: [dagFilter(route), labelFilter(route), dateFilter(route, "Asked")],
    actions: forAll({
      verb: "Cancel", noun: "waiting request", past: "Cancelled", danger: true, body: endsAs("Each task ends as"),
      apply: oneByOne(
        async (some) => (await read(route, { ...some, request_state: "waiting" })).hitl_details,
        (request, inputs) => call("PATCH", instancePath(request), { new_state: inputs.state.value, only_unfinished: true })),
    }),
    headings: ["Request", "Task", "Assigned to", "Asked", "Times out", ""],
    nothing: empty("Nothing needs an answer", "Tasks appear here when they ask a person to approve, choose or fill in something."),
  });
}

/** @param {Api.Detail} request */
function valuesGiven({ params, params_input: values }) {
  const pairs = membersOf(values).map(([name, json]) => [params[name]?.schema.title ?? name, h("code", json)]);
  return pairs.length > 0 && h(".given", facts(pairs));
}

/**
 * For a task's panel. A link from a notifier has `answer` in its query, which opens the form and may fill it in.
 * @param {{request: Api.Detail, user: User}} asked @param {Route} route
 */
export function card({ request, user }, route) {
  const waiting = request.request_state === "waiting";
  const drawn = () => {
    if (route.query.answer === undefined || followed.has(route)) return;
    followed.add(route);
    location.replace(here({ answer: null }));
    if (waiting) answer(request, user, suggestionIn(route.query.answer));
  };
  return h(".notice.titled.request", { drawn },
    h(".grow", h(".name.clipped", { title: request.subject }, request.subject), h("div", waiting ? timeout(request) : outcome(request)), valuesGiven(request)),
    waiting && opener(request, user));
}

/** @param {Api.Wait} wait */
export const answerButton = (wait) => h("button.primary", {
  onclick: action(async () => {
    const asked = await latestOf(wait.dag_id, wait.run_id, wait.task_id, wait.map_index);
    if (asked?.request.request_state !== "waiting") return asked ? outcome(asked.request) : "The request is gone.";
    answer(asked.request, asked.user);
  }),
}, "Answer");

/** @param {Api.Detail} request @param {User} user */
const opener = (request, user) => may("operator") && h("button.primary", { onclick: () => answer(request, user) }, "Answer");

/** @param {string} text @returns {Suggestion} */
function suggestionIn(text) {
  try {
    return parse(text) ?? {};
  } catch {
    return {};
  }
}

/** @param {Api.Detail} request */
function timeout({ deadline, defaults }) {
  if (!deadline) return "It waits for an answer with no time limit.";
  return ["It times out ", ago(deadline), defaults ? `, and then takes ${defaults.join(", ")}.` : ", and then fails."];
}

/** @param {Api.Detail} request */
function outcome({ request_state: state, chosen_options: chosen, responded_by_user: user, responded_at: at }) {
  if (state === "withdrawn") return "Withdrawn, since its try ended.";
  if (state === "timed_out") return chosen ? `Timed out, and took ${chosen.join(", ")}.` : "Timed out.";
  return `${user?.name} chose ${chosen?.join(", ")}${at ? ` at ${stamp(at)}` : ""}.`;
}

/** A body that was written inside indented code loses that indentation. @param {string} text */
function dedented(text) {
  const indents = (text.match(/^[ \t]*(?=\S)/gm) ?? []).slice(/^[ \t]*\n/.test(text) ? 0 : 1);
  const common = indents.reduce((least, indent) => Math.min(least, indent.length), Infinity);
  return (indents.length ? text.replace(new RegExp(`^[ \\t]{0,${common}}`, "gm"), "") : text).trim();
}

/**
 * The text at once, and its Markdown when that comes. Markdown swallows some marks, so the text stays within reach.
 * @param {string} text @param {number} number @param {string} path
 */
function body(text, number, path) {
  const written = () => h(".request-body.written", { tabindex: 0 }, dedented(text));
  const drawn = async (/** @type {Element} */ element) => {
    render(element, written());
    /** @type {Api.FullDetail | null} */
    const latest = await get(path).catch(() => null);
    if (!latest?.body_html || latest.request_number !== number) return;
    render(element, h(".request-body", { tabindex: 0 }, markdown(latest.body_html)), h("details", h("summary.faint", "As written"), written()));
  };
  return h("div", { drawn });
}

/** @param {Api.Detail} request @param {User} user */
function whoAnswers({ assigned_users: assigned }, user) {
  if (user) return h("p.faint", `You answer as ${user.name}.`);
  const last = localStorage.getItem(REMEMBERED_USER) ?? "";
  const caution = "It is recorded with the answer, and taken on your word.";
  if (!assigned.length) return field("Your name", h("input", { name: "user", maxlength: 250, placeholder: "Optional", value: last }), caution);
  const select = h("select", { name: "user", required: true, value: assigned.some((one) => one.id === last) ? last : "" },
    h("option", { value: "" }), assigned.map((one) => h("option", { value: one.id }, one.name)));
  return field("Answering as *", select, `Only these users may answer. ${caution}`);
}

/** @param {Api.Detail} request @param {User} user @param {Suggestion} suggested */
function answer(request, user, suggested = {}) {
  const { dag_id: dag, dag_run_id: run, task_id: task, map_index: index } = request.task_instance;
  const path = `${instancePath(request)}/hitlDetails`;
  const { options, multiple } = request, lone = options.length === 1;
  const ticked = Array.isArray(suggested.options) ? suggested.options : request.defaults ?? [];
  const params = paramFields(request.params, suggested.params ?? {});
  const kind = multiple ? { type: "checkbox" } : { type: "radio", required: true };
  dialog({
    title: request.subject,
    verb: "Send the answer",
    body: [
      h("p.faint", `${taskName(task, index)} · ${dag} · ${run}`),
      request.body?.trim() && body(request.body, request.request_number, path),
      !lone && h("fieldset.field", h("legend", multiple ? "Choose one or more" : "Choose one"),
        options.map((text) => option(text, { ...kind, name: "chosen", checked: ticked.includes(text) }))),
      params.shown,
      whoAnswers(request, user),
      request.deadline && h("p.faint", timeout(request)),
    ],
    async submit(inputs) {
      const boxes = inputs.chosen?.closest("fieldset")?.querySelectorAll("input");
      const chosen = boxes ? options.filter((_, at) => boxes[at].checked) : options;
      if (!chosen.length) throw new FieldError(boxes?.[0] ?? inputs.chosen, "Nothing is chosen.");
      const name = inputs.user?.value.trim() || null;
      const rest = membersOf({ chosen_options: chosen, user: name, request_number: request.request_number });
      await call("PATCH", path, objectOf([["params_input", objectOf(params.read(inputs))], ...rest]));
      if (!user) localStorage.setItem(REMEMBERED_USER, name ?? "");
      return "The answer was taken.";
    },
  });
}
