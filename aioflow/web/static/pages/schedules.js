// The schedules that are stored as data, by name.

import { call, dagLink, get, path, unlessMissing } from "../api.js";
import { h } from "../dom.js";
import { dialog, field, FieldError, jsonIn, option } from "../form.js";
import { ago, span } from "../format.js";
import { jsonAt, membersOf, objectOf } from "../json.js";
import { dagFilter, forAll, listPage, oneByOne } from "../list.js";
import { scan } from "../scan.js";
import { action, empty } from "../widgets.js";
import { dagField } from "./parts.js";
import { may } from "./session.js";

/**
 * @import {Route} from "../api.js"
 * @import {Inputs} from "../form.js"
 */

export const title = "Schedules";

/** @type {Record<string, number>} */
const UNITS = { d: 86400, h: 3600, min: 60, m: 60, s: 1 };

/** @param {Route} route */
const chosen = ({ query }) => ({ search: query.q, dag_id: query.dag });
/** @param {Api.Schedule} one @param {object} changes */
const change = (one, changes) => call("PATCH", path`schedules/${one.name}`, changes);

/** @param {Route} route @returns {Promise<Api.Schedules>} */
export const load = (route) => scan("schedules", "schedules", chosen(route), route, (/** @type {Api.Schedule} */ one) => one.name);

/** @param {Api.Schedules} page @param {Route} route */
export function view(page, route) {
  const rows = page.schedules.map((one) => {
    const conf = jsonAt(one, "conf");
    return h("tr", { key: one.name },
      h("td.narrow", h("button.switch", {
        role: "switch", "aria-checked": !one.paused, "aria-label": `${one.name} is active`, disabled: !may("operator"),
        onclick: action(() => change(one, { paused: !one.paused })),
      })),
      h("td.wide",
        h(".titled", h("a.name.clipped", { href: dagLink(one.dag_id, null, null, { view: "runs", q: one.name }) }, one.name),
          Object.entries(one.labels).map(([name, value]) => h("span.tag.clipped.short", `${name}=${value}`))),
        conf !== "{}" && h("code.faint.clipped", { title: conf }, conf)),
      h("td", h("a.clipped.short", { href: dagLink(one.dag_id) }, one.dag_id)),
      h("td", typeof one.schedule === "number" ? `Every ${span(one.schedule)}` : [h("code", one.schedule), h("span.faint", ` ${one.timezone}`)], one.catchup && [" ", h("span.tag", "catchup")]),
      h("td", one.paused ? h("span.faint", "Paused") : ago(one.next_run)),
      h("td.narrow", may("operator") && h(".buttons",
        h("button", { "aria-label": `Edit ${one.name}`, onclick: () => edit(one) }, "Edit"),
        h("button", { "aria-label": `Delete ${one.name}`, onclick: () => remove(one) }, "Delete"))));
  });
  const all = async (/** @type {object} */ part) => /** @type {Api.Schedules} */ (await get("schedules", { ...chosen(route), ...part })).schedules;
  return listPage({
    title, route, page, rows,
    tools: may("operator") && h("button.primary", { onclick: () => add(route.query.dag) }, "Add a schedule"),
    filters: dagFilter(route),
    // Each takes a call of its own, which is no way to change more than can be counted.
    actions: !page.total_entries_limit && [
      forAll({ verb: "Pause", noun: "schedule", past: "Paused", apply: oneByOne(all, (one) => change(one, { paused: true })) }),
      forAll({ verb: "Resume", noun: "schedule", past: "Resumed", apply: oneByOne(all, (one) => change(one, { paused: false })) }),
    ],
    headings: ["Active", "Name", "DAG", "When", "Next run", ""],
    nothing: empty("No stored schedules", "These are data, not code: each runs a DAG on its own times, with its own conf. A DAG's own schedule is on its page."),
  });
}

/** A period as its number of seconds. Other text is a cron expression. @param {string} text */
function stepOf(text) {
  const [, amount, unit] = /^(\d+(?:\.\d+)?) ?(d|h|min|m|s)$/.exec(text.trim()) ?? [];
  return unit ? Number(amount) * UNITS[unit] : text;
}

/** @param {string | number} step */
function textOf(step) {
  if (typeof step === "string") return step;
  const [unit, size] = Object.entries(UNITS).find(([, seconds]) => step % seconds === 0) ?? ["s", 1];
  return `${step / size}${unit}`;
}

/** @param {Api.Schedule} [one] */
const timingFields = (one) => [
  field("When", h("input", { name: "schedule", required: true, placeholder: "0 6 * * *", value: one && textOf(one.schedule), "data-about": "cron\nnot a schedule" }),
    "A cron expression, or a period such as 15min or 2h."),
  field("Time zone", h("input", { name: "timezone", required: true, value: one?.timezone ?? "UTC", "data-about": "time zone" })),
  option("Make a run for every time that is missed, not only the latest", { name: "catchup", checked: one?.catchup }),
];

/** @param {Inputs} inputs */
const timingIn = (inputs) => ({ schedule: stepOf(inputs.schedule.value), timezone: inputs.timezone.value.trim(), catchup: inputs.catchup.checked });

/** @param {string} [dag] */
function add(dag) {
  dialog({
    title: "Add a schedule", verb: "Save",
    body: [
      field("Name", h("input", { name: "name", required: true, maxlength: 250, "data-about": "schedule's name" })),
      dagField(dag), timingFields(),
      field("Conf", h("textarea", { name: "conf", rows: 3, placeholder: '{"customer": "acme"}', "data-about": "The conf" }), "A JSON object, for each run."),
    ],
    async submit(inputs) {
      const name = inputs.name.value.trim(), address = path`schedules/${name}`;
      if (/^\.{0,2}$/.test(name)) throw new FieldError(inputs.name, "Give a name with a letter or a digit in it.");
      if (await get(address).catch(unlessMissing)) throw new FieldError(inputs.name, "A schedule has this name already. Edit that one, or choose another.");
      await call("PUT", address, objectOf([["conf", jsonIn(inputs.conf)], ...membersOf({ dag_id: inputs.dag_id.value.trim(), ...timingIn(inputs) })]));
      return `The schedule ${name} is set.`;
    },
  });
}

/** It sends only what was changed, so another's change to the rest stays. @param {Api.Schedule} one */
function edit(one) {
  dialog({
    title: `Edit ${one.name}`, verb: "Save", body: timingFields(one),
    submit: (inputs) => change(one, Object.fromEntries(Object.entries(timingIn(inputs)).filter(([name, value]) => value !== Reflect.get(one, name)))),
  });
}

/** @param {Api.Schedule} one */
function remove(one) {
  dialog({
    title: `Delete ${one.name}`, verb: "Delete", danger: true,
    body: h("p", "It makes no more runs. Those that it has made go on."),
    submit: () => call("DELETE", path`schedules/${one.name}`),
  });
}
