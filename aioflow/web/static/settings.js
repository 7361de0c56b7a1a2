// Connections, variables and pools: three lists with a form each.

import { call, get } from "./api.js";
import { h } from "./dom.js";
import { none, number } from "./format.js";
import { dialog, empty, field, offsetOf, PAGE_SIZE, pager, searchBox, table } from "./widgets.js";

const KEEP = "A secret is never shown. Leave *** as it is to keep it.";
const TYPES = ["http", "postgres", "mysql", "mssql", "sqlite", "aws", "smtp", "slack", "snowflake", "spark", "kubernetes", "fs"];
const text = (value) => (value == null || value === "" ? none() : String(value));
const clipped = (value, tag = "span") => (value ? h(`${tag}.clipped`, { title: value.slice(0, 1000) }, value.slice(0, 300)) : none());

function listPage({ noun, id, idOnChange = id, pattern, about, columns, fields }) {
  const plural = `${noun}s`;
  const title = plural[0].toUpperCase() + plural.slice(1);
  const address = (entry) => `${plural}/${encodeURIComponent(entry[id])}`;

  function edit(entry) {
    dialog({
      title: entry ? `Edit ${entry[id]}` : `Add a ${noun}`,
      verb: "Save",
      body: fields.map(({ name, label, tag = "input", hint, suggestions, ...props }) => [
        field(label, h(tag, {
          name, autocomplete: "off", value: entry?.[name] ?? "", readonly: Boolean(entry) && name === id, list: suggestions && name, ...props,
        }), hint),
        suggestions && h("datalist", { id: name }, suggestions.map((value) => h("option", { value }))),
      ]),
      submit(inputs) {
        const body = Object.fromEntries(fields.map(({ name, type }) => {
          const { value } = inputs.namedItem(name);
          return [entry && name === id ? idOnChange : name, value === "" && name !== "value" ? null : type === "number" ? Number(value) : value];
        }));
        return entry ? call("PATCH", address(entry), body) : call("POST", plural, body);
      },
    });
  }

  const remove = (entry) => dialog({
    title: `Delete ${entry[id]}`, verb: "Delete", danger: true,
    body: h("p", `Tasks that use this ${noun} will no longer find it. This cannot be undone.`),
    submit: () => call("DELETE", address(entry)),
  });

  const row = (entry) => h("tr", { key: entry[id] },
    h("td", h("span.name", entry[id])),
    Object.values(columns).map((show, at, all) => h(at === all.length - 1 ? "td.wide" : "td", show(entry))),
    h("td.narrow", h(".buttons",
      h("button", { "aria-label": `Edit ${entry[id]}`, onclick: () => edit(entry) }, "Edit"),
      h("button", { "aria-label": `Delete ${entry[id]}`, disabled: entry[id] === "default_pool", onclick: () => remove(entry) }, "Delete"))));

  return {
    title,
    load: (route) => get(plural, { [pattern]: route.query.q, limit: PAGE_SIZE, offset: offsetOf(route) }),
    view: ({ [plural]: entries, total_entries: total }, route) => h(".page",
      h(".heading", h("h1", `${title} `, h("span.faint", number(total))),
        searchBox(`Search ${plural}`, route), h("button.primary", { onclick: () => edit() }, `Add a ${noun}`)),
      entries.length ? table([fields[0].label, ...Object.keys(columns), h("span.unseen", "Actions")], entries.map(row))
        : route.query.q ? empty(`No ${noun} matches`) : empty(`No ${plural} yet`, about),
      pager(offsetOf(route), entries.length, total)),
  };
}

export const connections = listPage({
  noun: "connection", id: "connection_id", pattern: "connection_id_pattern",
  about: "A connection says where a system is and how to log in. Those set in the environment are not listed.",
  columns: {
    Type: (entry) => h("span.tag", entry.conn_type),
    Host: (entry) => text(entry.host && entry.port ? `${entry.host}:${entry.port}` : entry.host),
    Login: (entry) => text(entry.login),
    Schema: (entry) => text(entry.schema),
    Description: (entry) => clipped(entry.description),
  },
  fields: [
    { name: "connection_id", label: "Id", required: true },
    { name: "conn_type", label: "Type", required: true, suggestions: TYPES },
    { name: "host", label: "Host" },
    { name: "port", label: "Port", type: "number", min: 0, max: 65535 },
    { name: "schema", label: "Schema" },
    { name: "login", label: "Login" },
    { name: "password", label: "Password", type: "password", autocomplete: "new-password", hint: "It is never shown. Leave it as it is to keep it." },
    { name: "extra", label: "Extra", tag: "textarea", placeholder: "A JSON object", hint: KEEP },
    { name: "description", label: "Description" },
  ],
});

export const variables = listPage({
  noun: "variable", id: "key", pattern: "variable_key_pattern",
  about: "A variable is a value that DAGs read by name. Those set in the environment are not listed.",
  columns: { Value: (entry) => h(".short", clipped(entry.value, "code")), Description: (entry) => clipped(entry.description) },
  fields: [
    { name: "key", label: "Key", required: true, hint: "A key with a word such as password, secret or token makes it a secret." },
    { name: "value", label: "Value", tag: "textarea", rows: 4, hint: KEEP },
    { name: "description", label: "Description" },
  ],
});

export const pools = listPage({
  noun: "pool", id: "name", idOnChange: "pool", pattern: "pool_name_pattern",
  columns: {
    "In use": (pool) => h(".titled",
      pool.slots > 0 && h("progress", { max: pool.slots, value: pool.occupied_slots, "aria-hidden": true }),
      `${number(pool.occupied_slots)}${pool.slots < 0 ? ", no limit" : ` of ${number(pool.slots)}`}`),
    Waiting: (pool) => number(pool.scheduled_slots),
    Description: (pool) => clipped(pool.description),
  },
  fields: [
    { name: "name", label: "Name", required: true },
    { name: "slots", label: "Slots", type: "number", min: -1, required: true, hint: "How many tasks may run at once. -1 is no limit." },
    { name: "description", label: "Description" },
  ],
});
