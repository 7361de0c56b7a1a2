// Who is signed in, and what their role allows. The server decides: this only spares them buttons that it would refuse.

import { call, get } from "../api.js";
import { h } from "../dom.js";
import { action } from "../widgets.js";

/** @type {Api.Role[]} */
export const ROLES = ["viewer", "operator", "admin"];

/** @type {Api.Me | null} */
let me = null;

export async function learnWhoIsSignedIn() {
  me = await get("me");
}

/** @param {Api.Role} role */
export const may = (role) => ROLES.indexOf(me?.role ?? "viewer") >= ROLES.indexOf(role);

async function signOut() {
  await call("DELETE", "me/session");
  location.reload();
}

export const signedIn = () => me && [
  h(".who", h("span.name.clipped", { title: me.name }, me.name), h("span.tag", me.role)),
  me.can_sign_out && h("button.plain", { onclick: action(signOut) }, "Sign out"),
];
