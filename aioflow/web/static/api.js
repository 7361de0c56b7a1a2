// The REST API, and the addresses of pages. All are relative, so the app works under any prefix.

import { parse } from "./json.js";
import { noteReply } from "./pace.js";

/**
 * @typedef {string | number | boolean | null | undefined} Parameter
 * @typedef {Record<string, Parameter | Parameter[]>} Query Those that are null or empty are left out.
 * @typedef {{
 *   address: string, page: string, steps: string[], dag: string, run: string, task: string, declared: string,
 *   query: Record<string, string | undefined>,
 * }} Route `steps` are those after the page's name. A DAG, run or task that the address lacks is "".
 */

const LONGEST_READ_MS = 30_000;
const SIGNED_OUT = "You are signed out. Reload the page to sign in.";

export class Refused extends Error {
  /** @param {number} status 0 if there was no answer. @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** A template tag that encodes each value as one step of a path. @param {TemplateStringsArray} parts @param {(string | number)[]} values */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** @param {string} address @param {Query} query */
export function withQuery(address, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((one) => [name, String(one ?? "")]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text ? `${address}?${text}` : address;
}

/**
 * @param {string} method @param {string} address @param {object | string} [body] Data, or JSON that is already text.
 * @param {AbortSignal} [signal] @returns {Promise<any>} One of the shapes in `Api`.
 */
export async function call(method, address, body, signal) {
  const isRead = method === "GET";
  /** @type {RequestInit} */
  const options = { method, redirect: "manual" };
  // A change is never given up on, since it may yet be made.
  if (isRead) options.signal = AbortSignal.any([AbortSignal.timeout(LONGEST_READ_MS), ...(signal ? [signal] : [])]);
  if (body !== undefined) {
    options.headers = { "content-type": "application/json" };
    options.body = typeof body === "string" ? body : JSON.stringify(body);
  }
  const silence = `The server does not answer.${isRead ? "" : " The change may or may not have been made."}`;
  const unanswered = (/** @type {Error} */ error) => Promise.reject(signal?.aborted ? error : new Refused(0, silence));
  const response = await fetch(`api/v2/${address}`, options).catch(unanswered);
  const text = await response.text().catch(unanswered);
  noteReply(text);
  const data = text && response.headers.get("content-type")?.startsWith("application/json") ? parse(text) : null;
  // The API neither redirects nor sends a page. The login in front of it does, once a session has ended.
  if (response.type === "opaqueredirect" || response.status === 401 || (response.ok && response.status !== 204 && !data)) {
    throw new Refused(401, isRead ? SIGNED_OUT : "You are signed out, so nothing was changed. Sign in from another tab, and try again.");
  }
  if (response.ok) return data;
  throw new Refused(response.status, data?.detail ?? `The server answered ${response.status}.`);
}

/** @param {string} address @param {Query} [query] @param {AbortSignal} [signal] */
export const get = (address, query, signal) => call("GET", withQuery(address, query), undefined, signal);

/** For `catch`: gives null for what is not there. @param {unknown} error */
export const unlessMissing = (error) => (error instanceof Refused && error.status === 404 ? null : Promise.reject(error));

const KEPT_MS = 3000;
/** @type {Map<string, {at: number, digest?: string, text: string, data: unknown}>} */
const kept = new Map();

/**
 * For what seldom changes. It is read again after a while, or, if a `digest` is given, once that differs.
 * An answer that has not changed stays the same object.
 * @param {string} address @param {Query} [query] @param {string} [digest] @returns {Promise<any>}
 */
export async function getSeldom(address, query, digest) {
  const key = withQuery(address, query);
  const known = kept.get(key);
  if (known && (digest ? known.digest === digest : performance.now() - known.at < KEPT_MS)) return known.data;
  const fresh = await get(key);
  const text = JSON.stringify(fresh);
  const data = known?.text === text ? known.data : fresh;
  if (kept.size > 20) kept.clear();
  kept.set(key, { at: performance.now(), digest, text, data });
  return data;
}

export function forgetKept() {
  for (const known of kept.values()) known.at = -Infinity;
}

/** @param {string} dag @param {string} run */
export const runPath = (dag, run) => path`dags/${dag}/dagRuns/${run}`;
/** @param {string} dag @param {string} run @param {string} task */
export const taskPath = (dag, run, task) => `${runPath(dag, run)}${path`/taskInstances/${task}`}`;

/** @param {string} dag @param {string | null} [run] @param {string | null} [task] @param {Query} [query] */
export function dagLink(dag, run, task, query) {
  const steps = path`#/dags/${dag}` + (run ? path`/runs/${run}` : "") + (run && task ? path`/tasks/${task}` : "");
  return withQuery(steps, query);
}

/** @param {string} dag @param {string} run @param {string} task @param {number} index @param {Query} [query] */
export const taskLink = (dag, run, task, index, query) => dagLink(dag, run, task, { ...query, map_index: index >= 0 ? index : null });

/** @returns {Route} */
export function currentRoute() {
  const [address, ...query] = location.hash.split("?");
  const [, page = "", ...steps] = address.split("/").map(decode);
  const [dag = "", , run = "", , task = ""] = page === "dags" ? steps : [];
  // An iteration of a loop, a step and an undo, such as load@2 and load:fetch.1, are drawn as the task that was declared.
  const declared = task.split(/[@:]/)[0];
  return { address: address || "#/", page, steps, dag, run, task, declared, query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

/** @param {string} step */
function decode(step) {
  try {
    return decodeURIComponent(step);
  } catch {
    return step;
  }
}

/** The present page, with some of its query changed. @param {Query} changes */
export function here(changes) {
  const { address, query } = currentRoute();
  return withQuery(address, { ...query, ...changes });
}

export const refresh = () => dispatchEvent(new Event("refresh"));
export const redraw = () => dispatchEvent(new Event("redraw"));
