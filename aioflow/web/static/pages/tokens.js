// Named tokens: who may use these pages and the REST API, and in which role.

import { call, get, path, withQuery } from "../api.js";
import { h } from "../dom.js";
import { dialog, field } from "../form.js";
import { ago, now } from "../format.js";
import { listPage, paging } from "../list.js";
import { empty } from "../widgets.js";
import { ROLES } from "./session.js";

/** @import {Route} from "../api.js" */

export const title = "Tokens";
/** @type {Api.Role} */
export const role = "admin";

const LIFETIMES = [["90d", "In 90 days"], ["1d", "In a day"], ["30d", "In 30 days"], ["365d", "In a year"], ["", "Never"]];

/** @param {Route} route @returns {Promise<Api.NamedTokens>} */
export const load = (route) => get("tokens", { search: route.query.q, ...paging(route) });

/** @param {Api.NamedTokens} page @param {Route} route */
export function view(page, route) {
  const rows = page.tokens.map((one) => h("tr", { key: one.name },
    h("td.wide", h("a.name.clipped", { href: withQuery("#/audit", { who: one.name }), title: "See what it has changed" }, one.name)),
    h("td", h("span.tag", one.role)),
    h("td", ago(one.created_at), h(".faint.clipped.short", `by ${one.created_by}`)),
    h("td", !one.expires_at ? "Never" : Date.parse(one.expires_at) <= now() ? h("span.tag.warning", "expired") : ago(one.expires_at)),
    h("td.narrow", h(".buttons", h("button", { "aria-label": `Revoke ${one.name}`, onclick: () => revoke(one) }, "Revoke")))));
  return listPage({
    title, route, page, rows,
    tools: h("button.primary", { onclick: create }, "Create a token"),
    headings: ["Name", "Role", "Created", "Expires", ""],
    nothing: empty("No named tokens", "Give each person or program its own, so that the audit trail has their names and you can revoke one alone."),
  });
}

function create() {
  /** @type {Api.MadeToken} */
  let made;
  dialog({
    title: "Create a token", verb: "Create",
    body: [
      field("Name", h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off", "data-about": "token's name\nalready a token" }), "That of a person or a program."),
      field("Role", h("select", { name: "role" }, ROLES.map((one) => h("option", one))),
        "A viewer reads. An operator also steers work. An admin also changes variables, connections and tokens."),
      field("Expires", h("select", { name: "expires_in" }, LIFETIMES.map(([value, text]) => h("option", { value }, text)))),
    ],
    async submit(inputs) {
      made = await call("POST", "tokens", { name: inputs.name.value.trim(), role: inputs.role.value, expires_in: inputs.expires_in.value || null });
    },
    after: () => dialog({
      title: `The token of ${made.name}`, verb: "I have copied it", submit: () => null,
      body: field("Token", h("input", { name: "token", readonly: true, value: made.token, onfocus: (/** @type {{target: HTMLInputElement}} */ { target }) => target.select() }),
        "Copy it now. Only its hash is stored, so it cannot be shown again."),
    }),
  });
}

/** @param {Api.NamedToken} one */
function revoke(one) {
  dialog({
    title: `Revoke ${one.name}`, verb: "Revoke", danger: true,
    body: h("p", "It stops working at once. Browsers that signed in with it are signed out, and its event streams end."),
    submit: () => call("DELETE", path`tokens/${one.name}`),
  });
}
