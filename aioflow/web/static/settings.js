// Connections, variables and pools: three lists with a form each.

import { call, get, path } from "./api.js";
import { h } from "./dom.js";
import { dialog, field, option } from "./form.js";
import { count, none, number } from "./format.js";
import { forAll, listPage, oneByOne, paging } from "./list.js";
import { may } from "./pages/session.js";
import { empty } from "./widgets.js";

/**
 * @import {Route} from "./api.js"
 * @import {Child, Edit, Props} from "./dom.js"
 * @import {Inputs, Preview} from "./form.js"
 * @typedef {Props & {name: string, label: string, tag?: string, hint?: string, suggestions?: string[]}} Field
 * @typedef {{revision: string, secrets?: string[], [field: string]: unknown}} Entry
 *   `secrets` are the places that the server has masked: a field, such as /password, or a member of its JSON, such as /extra/token.
 */

const TYPES = ["http", "postgres", "mysql", "mssql", "sqlite", "aws", "smtp", "slack", "snowflake", "spark", "kubernetes", "fs"];
const DEFAULT_POOL = "default_pool";

/** @param {string | null} value */
const clipped = (value, tag = "span") => (value ? h(`${tag}.clipped`, { title: value.slice(0, 1000) }, value.slice(0, 300)) : none());
/** @param {string | null} value */
const short = (value, tag = "span") => h(".short", clipped(value, tag));
/** @param {Entry | undefined} entry @param {string} name */
const secretsIn = (entry, name) => entry?.secrets?.filter((place) => place.split("/")[1] === name) ?? [];
/** @param {Entry | undefined} entry @param {string} name */
const isSecret = (entry, name) => secretsIn(entry, name)[0] === `/${name}`;

/** A secret has a tick that keeps it. No text in a box ever stands for one. @param {Field} about @param {Entry | undefined} entry @param {string} id */
function control({ name, label, tag = "input", hint, suggestions, ...props }, entry, id) {
  const shown = String(entry?.[name] ?? ""), place = `/${name}`;
  const untick = (/** @type {Edit} */ { target }) => Object.assign(target.form?.elements.namedItem(place) ?? {}, { checked: !target.value });
  const text = isSecret(entry, name) ? { placeholder: shown === "***" ? "Type a new one to replace it" : shown, required: false, oninput: untick } : { value: shown };
  return [
    field(label, h(tag, { name, autocomplete: "off", readonly: Boolean(entry) && name === id, list: suggestions && `${name}-choices`, ...props, ...text }), hint),
    secretsIn(entry, name).map((secret) =>
      option(`Keep the secret${secret === place ? "" : ` at ${secret.slice(place.length + 1)}`} unchanged`, { name: secret, checked: true })),
    suggestions && h("datalist", { id: `${name}-choices` }, suggestions.map((value) => h("option", { value }))),
  ];
}

/** @param {Field} about @param {HTMLInputElement} input */
const valueOf = ({ name, type }, { value }) => (value === "" && name !== "value" ? null : type === "number" ? Number(value) : value);

/** Just what was changed. @param {Field[]} fields @param {Entry} entry @param {Inputs} inputs */
function changesIn(fields, entry, inputs) {
  const isKept = (/** @type {string} */ place) => inputs[place].checked;
  const changed = fields.filter(({ name }) => !secretsIn(entry, name).every(isKept) || inputs[name].value !== asInBox(inputs[name], isSecret(entry, name) ? "" : entry[name]));
  const unchanged = entry.secrets && changed.flatMap(({ name }) => secretsIn(entry, name).filter(isKept));
  return { ...Object.fromEntries(changed.map((about) => [about.name, valueOf(about, inputs[about.name])])), unchanged, revision: entry.revision };
}

/** A box changes the line ends of what it is given. @param {HTMLInputElement} input @param {unknown} value */
const asInBox = (input, value) => String(value ?? "").replace(/\r\n?|\n/g, input.tagName === "TEXTAREA" ? "\n" : "");

/**
 * @template {Entry} T
 * @param {object} kind
 * @param {string} kind.noun
 * @param {string} kind.about
 * @param {Record<string, (entry: T) => Child>} kind.columns
 * @param {Field[]} kind.fields The first is its name.
 * @param {(name: string) => Promise<Preview>} [kind.use] What deleting one would affect.
 */
function settingsPage({ noun, about, columns, fields, use }) {
  const plural = `${noun}s`, title = plural[0].toUpperCase() + plural.slice(1), id = fields[0].name;
  const nameOf = (/** @type {T} */ entry) => String(entry[id]);
  const address = (/** @type {T} */ entry) => path`${plural}/${nameOf(entry)}`;
  const warning = `Tasks that use ${use ? "a pool that is gone wait until it exists again" : `a ${noun} that is gone will not find it`}. This cannot be undone.`;

  /** @param {T} [entry] */
  const edit = (entry) => dialog({
    title: entry ? `Edit ${nameOf(entry)}` : `Add a ${noun}`,
    verb: "Save",
    body: fields.map((one) => control(one, entry, id)),
    submit: (inputs) => entry
      ? call("PATCH", address(entry), changesIn(fields, entry, inputs))
      : call("POST", plural, Object.fromEntries(fields.map((one) => [one.name, valueOf(one, inputs[one.name])]))),
  });

  /** @param {T} entry */
  const remove = (entry) => dialog({
    title: `Delete ${nameOf(entry)}`, verb: "Delete", danger: true, body: h("p", warning),
    preview: use && (() => use(nameOf(entry))),
    submit: () => call("DELETE", address(entry)),
  });

  // Pools hold no secrets, so each of their roles is one lower.
  /** @type {Api.Role[]} */
  const [toRead, toChange] = noun === "pool" ? ["viewer", "operator"] : ["operator", "admin"];

  /** @param {T} entry */
  const row = (entry) => h("tr", { key: nameOf(entry) },
    h("td", h("span.name.clipped.short", { title: nameOf(entry) }, nameOf(entry))),
    Object.values(columns).map((show, at, all) => h(at === all.length - 1 ? "td.wide" : "td", show(entry))),
    h("td.narrow", may(toChange) && h(".buttons",
      h("button", { "aria-label": `Edit ${nameOf(entry)}`, onclick: () => edit(entry) }, "Edit"),
      h("button", { "aria-label": `Delete ${nameOf(entry)}`, disabled: Boolean(use) && nameOf(entry) === DEFAULT_POOL, onclick: () => remove(entry) }, "Delete"))));

  /** @param {Route} route @param {{limit: number, offset: number}} some */
  async function read(route, some) {
    const page = await get(plural, { search: route.query.q, ...some });
    return { total_entries: Number(page.total_entries), entries: /** @type {T[]} */ (page[plural]) };
  }

  return {
    title,
    role: toRead,
    load: (/** @type {Route} */ route) => read(route, paging(route)),
    view: (/** @type {Awaited<ReturnType<typeof read>>} */ page, /** @type {Route} */ route) => listPage({
      title, route, page, rows: page.entries.map(row),
      tools: may(toChange) && h("button.primary", { onclick: () => edit() }, `Add a ${noun}`),
      // Pools go one at a time, each with its own warning.
      actions: !use && may(toChange) && forAll({
        verb: "Delete", noun, past: "Deleted", danger: true, body: h("p", warning),
        apply: oneByOne(async (some) => (await read(route, some)).entries, (entry) => call("DELETE", address(entry))),
      }),
      headings: [fields[0].label, ...Object.keys(columns), ""],
      nothing: empty(`No ${plural} yet`, about),
    }),
  };
}

export const connections = settingsPage({
  noun: "connection",
  about: "A connection says where a system is and how to log in. Those set in the environment are not listed.",
  columns: /** @type {Record<string, (entry: Api.Connection) => Child>} */ ({
    Type: (entry) => h("span.tag", entry.conn_type),
    Host: (entry) => short(entry.host && entry.port ? `${entry.host}:${entry.port}` : entry.host),
    Login: (entry) => short(entry.login),
    Schema: (entry) => short(entry.schema),
    Description: (entry) => clipped(entry.description),
  }),
  fields: [
    { name: "connection_id", label: "Id", required: true, "data-about": "There is already\nconnection's id" },
    { name: "conn_type", label: "Type", required: true, suggestions: TYPES },
    { name: "host", label: "Host" },
    { name: "port", label: "Port", type: "number", min: 0, max: 65535 },
    { name: "schema", label: "Schema" },
    { name: "login", label: "Login" },
    { name: "password", label: "Password", type: "password", autocomplete: "new-password" },
    { name: "extra", label: "Extra", tag: "textarea", rows: 3, placeholder: "A JSON object", "data-about": "has an extra" },
    { name: "description", label: "Description" },
  ],
});

export const variables = settingsPage({
  noun: "variable",
  about: "A variable is a value that DAGs read by name. Those set in the environment are not listed.",
  columns: /** @type {Record<string, (entry: Api.Variable) => Child>} */ ({
    Value: (entry) => short(entry.value, "code"),
    Description: (entry) => clipped(entry.description),
  }),
  fields: [
    { name: "key", label: "Key", required: true, hint: "A key with a word such as password, secret or token makes it a secret.", "data-about": "There is already\nvariable's key" },
    { name: "value", label: "Value", tag: "textarea", rows: 4 },
    { name: "description", label: "Description" },
  ],
});

export const pools = settingsPage({
  noun: "pool",
  about: "A pool limits how many of its tasks run at once.",
  columns: /** @type {Record<string, (pool: Api.Pool) => Child>} */ ({
    "In use": (pool) => h(".titled",
      pool.slots > 0 && h("progress", { max: pool.slots, value: pool.occupied_slots, "aria-hidden": true }),
      `${number(pool.occupied_slots)}${pool.slots < 0 ? ", no limit" : ` of ${number(pool.slots)}`}`),
    Waiting: (pool) => number(pool.scheduled_slots),
    Description: (pool) => clipped(pool.description),
  }),
  fields: [
    { name: "name", label: "Name", required: true, "data-about": "There is already\npool's name" },
    { name: "slots", label: "Slots", type: "number", min: -1, required: true, hint: "How many tasks may run at once. -1 is no limit." },
    { name: "description", label: "Description" },
  ],
  async use(name) {
    /** @type {Api.PoolUse} */
    const { occupied_slots: used, scheduled_slots: waiting, dag_ids: dags } = await get(path`pools/${name}/use`);
    const named = dags.length ? ` Tasks of ${dags.slice(0, 10).join(", ")}${dags.length > 10 ? ` and ${count(dags.length - 10, "more DAG")}` : ""} name it.` : "";
    const isUsed = used + waiting + dags.length > 0;
    const text = isUsed ? `This pool is in use: ${count(used, "slot")} taken, and ${count(waiting, "task")} waiting.${named}` : "No task uses this pool.";
    return { shown: h("p.notice", { class: isUsed ? "problem" : "" }, text), ready: true };
  },
});
