// Times, spans and states as people read them.

import { h } from "./dom.js";

/** @typedef {string | null | undefined} Moment In ISO 8601. */

export const inUtc = () => localStorage.getItem("aioflow.zone") !== "local";

/** @param {string | number} value */
export function stamp(value) {
  const date = new Date(value);
  const shifted = inUtc() ? date : new Date(date.getTime() - date.getTimezoneOffset() * 60000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

/** @param {Moment} value */
export const time = (value) => (value ? h("time", { datetime: value, title: relative(value) }, stamp(value)) : none());
/** @param {Moment} value */
export const ago = (value) => (value ? h("time", { datetime: value, title: stamp(value) }, relative(value)) : none());
export const none = () => h("span.faint.none", "–");

let skew = 0;
/** The server's time, in milliseconds. The browser's own clock may be wrong. */
export const now = () => Date.now() + skew;
/** @param {string} serverTime */
export function setClock(serverTime) {
  skew = Date.parse(serverTime) - Date.now();
}

/** @param {string} value */
function relative(value) {
  const ahead = (Date.parse(value) - now()) / 1000;
  if (Math.abs(ahead) < 1.5) return "just now";
  const words = span(Math.round(Math.abs(ahead)));
  return ahead > 0 ? `in ${words}` : `${words} ago`;
}

/** @param {number | null | undefined} seconds @returns {string} */
export function span(seconds) {
  if (seconds == null) return "";
  if (seconds < 0) return `-${span(-seconds)}`;
  if (seconds === 0) return "0";
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))} ms`;
  if (seconds < 59.5) return `${Number(seconds.toPrecision(2))} s`;
  const whole = Math.round(seconds);
  const [size, unit, part, partUnit] = whole < 3600 ? [60, "m", 1, "s"] : whole < 86400 ? [3600, "h", 60, "m"] : [86400, "d", 3600, "h"];
  const rest = Math.floor((whole % size) / part);
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${partUnit}` : ""}`;
}

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");
/** A long list is counted only so far. @param {number} total @param {unknown} [capped] */
export const inAll = (total, capped) => `${number(total)}${capped ? " or more" : ""}`;
/** The server counts a DAG's held runs only so far. @param {number} held */
export const heldCount = (held) => inAll(held, held >= 10_000);
/** @param {number} value @param {string} noun */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
/** @param {string} task @param {number} index */
export const taskName = (task, index) => (index >= 0 ? `${task} [${index}]` : task);
/** @param {string | null} state */
export const stateName = (state) => (state ? state.replaceAll("_", " ") : "no state");

/** Each state has a shape of its own, as well as a colour. @param {string | null} state */
export const mark = (state) => h("i.mark", { class: `s-${state || "none"}` });
/** @param {string | null} state */
export const badge = (state) => h("span.badge", { class: `s-${state || "none"}` }, h("i.mark"), stateName(state));

/** @param {string | null} state */
export const isFinished = (state) => ["success", "failed", "upstream_failed", "skipped", "removed"].includes(state ?? "");
