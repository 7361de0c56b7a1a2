// The frame around every page, and the loop that keeps the page live.

import { currentRoute, forgetKept, get, redraw, Refused } from "./api.js";
import * as dag from "./dag.js";
import * as dags from "./dags.js";
import { find, h, render } from "./dom.js";
import { inUtc, setClock } from "./format.js";
import { isFiltered, unfiltered } from "./list.js";
import { forgive, restAfter } from "./pace.js";
import * as assets from "./pages/assets.js";
import * as audit from "./pages/audit.js";
import * as backfills from "./pages/backfills.js";
import * as home from "./pages/home.js";
import * as limits from "./pages/limits.js";
import * as notes from "./pages/notes.js";
import * as processes from "./pages/processes.js";
import * as schedules from "./pages/schedules.js";
import { learnWhoIsSignedIn, may, signedIn } from "./pages/session.js";
import * as tokens from "./pages/tokens.js";
import * as requests from "./requests.js";
import * as runs from "./runs.js";
import { connections, pools, variables } from "./settings.js";
import * as waits from "./waits.js";
import { drawingFault, empty, messageOf } from "./widgets.js";

/**
 * @import {Route} from "./api.js"
 * @import {Child} from "./dom.js"
 * @typedef {{title: string, role?: Api.Role, load(route: Route): Promise<unknown>, view(data: unknown, route: Route): Child}} Page `role` may read it.
 * @typedef {{route: Route, hash?: string, data?: unknown, refusal?: string, fault?: unknown}} Loaded
 */

/** The navigation, in groups. A page's name is the first step of its address. @type {Record<string, Page>[]} */
const SECTIONS = [
  { home, dags, runs, requests, waits },
  { backfills, schedules, assets },
  { processes, limits, pools, connections, variables },
  { notes, audit, tokens },
];
const FRONT_PAGE = "home";
const PAGES = new Map(SECTIONS.flatMap((section) => Object.entries(section)));
const RETRY_MS = 1500;
// The server answers a wait for changes within two seconds.
const LATE_MS = 6000;

/** @type {Loaded | null} */
let shown = null;
let trouble = "", isLate = false, isMenuOpen = false;
let interruption = new AbortController();

/** @param {Route} route */
const nameOf = (route) => (PAGES.has(route.page) ? route.page : FRONT_PAGE);
/** @param {Route} route @returns {Page} */
const pageFor = (route) => (route.dag ? dag : PAGES.get(nameOf(route)) ?? dags);

/** It never throws, since the loop that calls it keeps every page live. */
function draw() {
  try {
    try {
      drawFrame(shown && content(shown));
    } catch (error) {
      console.error(error);
      drawFrame(drawingFault(error));
    }
  } catch (error) {
    render(find("#app"), drawingFault(error));
  }
}

/** @param {Loaded} loaded */
function content({ route, data, refusal, fault }) {
  if (fault) throw fault;
  if (!refusal) return pageFor(route).view(data, route);
  return empty("There is nothing to show here", refusal, " ",
    isFiltered(route) ? h("a", { href: unfiltered(route) }, "Remove the filters.") : h("a", { href: "#/dags" }, "See all DAGs."));
}

/** @param {boolean} isOpen */
function showMenu(isOpen) {
  isMenuOpen = isOpen;
  draw();
}

/** @param {Child} page */
function drawFrame(page) {
  const route = currentRoute();
  const theme = localStorage.getItem("aioflow.theme");
  const isDark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.style.colorScheme = theme ?? "";
  document.title = `${route.dag || pageFor(route).title} · aioflow`;
  const remember = (/** @type {string} */ name, /** @type {string} */ value) => () => {
    localStorage.setItem(name, value);
    redraw();
    interruption.abort();
  };
  const status = trouble ? "Offline" : isLate ? "No answer" : shown ? "Live" : "Loading";
  render(find("#app"),
    h("header.frame",
      h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "aioflow"),
      h("span.live", { class: status === "Live" ? "" : "off" }, status),
      h("button.menu-button", { "aria-expanded": isMenuOpen, onclick: () => showMenu(!isMenuOpen) }, "Menu"),
      h(".menu",
        h("nav", { "aria-label": "Sections", onclick: () => showMenu(false) }, SECTIONS.map((section) =>
          h("div", Object.entries(section).map(([name, { title, role = "viewer" }]) =>
            may(role) && h("a", { href: `#/${name}`, "aria-current": name === nameOf(route) && "page" }, title))))),
        h(".tools", signedIn(),
          h("button.plain", { title: "Switch between UTC and local time", onclick: remember("aioflow.zone", inUtc() ? "local" : "utc") }, inUtc() ? "UTC" : "Local time"),
          h("button.plain", { title: "Switch the theme", onclick: remember("aioflow.theme", isDark ? "light" : "dark") }, isDark ? "Dark" : "Light"),
          h("a.plain", { href: "openapi.json" }, "API")))),
    h(".content",
      trouble ? h("p.notice.problem.banner", { role: "alert" }, trouble)
        : isLate && h("p.notice.problem.banner.late", { role: "status" }, "The server has not answered for a while, so this may be out of date."),
      h("main", { key: shown && `${nameOf(shown.route)}/${shown.route.dag}`, "data-address": shown?.hash }, page)));
}

/** @param {Route} route @returns {Promise<Loaded>} */
async function load(route) {
  try {
    return { route, data: await pageFor(route).load(route) };
  } catch (error) {
    if (!(error instanceof Refused)) return { route, fault: error };
    if (![400, 403, 404, 422].includes(error.status)) throw error;
    return { route, refusal: error.message };
  }
}

/** @param {number} ms @param {AbortSignal} signal */
const sleep = (ms, signal) => new Promise((wake) => {
  signal.addEventListener("abort", wake);
  setTimeout(wake, signal.aborted ? 0 : ms);
});

/** While the answer is late, the page stops saying that it is live. @template T @param {Promise<T>} answer */
function watched(answer) {
  const timer = setTimeout(() => {
    isLate = true;
    draw();
  }, LATE_MS);
  return answer.finally(() => clearTimeout(timer));
}

/** @param {number | null} after @param {string | null} dagId @param {AbortSignal} signal */
async function nextChange(after, dagId, signal) {
  /** @type {Api.Change} */
  const change = await watched(get("changes", { after, dag_id: dagId }, signal));
  setClock(change.now);
  return change.seq;
}

async function keepLive() {
  let seq = null;
  for (;;) {
    const { signal } = (interruption = new AbortController());
    try {
      if (seq === null) await watched(learnWhoIsSignedIn());
      // The position is taken before the state is read, so no change falls between them.
      seq ??= await nextChange(null, null, signal);
      const route = currentRoute(), began = performance.now();
      const loaded = await watched(load(route));
      const rest = restAfter(performance.now() - began);
      if (JSON.stringify(route) !== JSON.stringify(currentRoute())) continue;
      [shown, trouble, isLate] = [{ ...loaded, hash: location.hash }, "", false];
      draw();
      await sleep(document.hidden ? 2 ** 30 : rest, signal);
      seq = await nextChange(seq, loaded.refusal ? null : route.dag, signal);
    } catch (error) {
      if (error === signal.reason) {
        forgive();
        continue;
      }
      if (!(error instanceof Refused)) console.error(error);
      trouble = `${messageOf(error)}${error instanceof Refused && error.status === 401 ? "" : " Trying again."}`;
      seq = null;
      draw();
      await sleep(RETRY_MS, signal);
    }
  }
}

addEventListener("hashchange", () => interruption.abort());
addEventListener("redraw", draw);
addEventListener("refresh", () => {
  forgetKept();
  interruption.abort();
});
document.addEventListener("visibilitychange", () => interruption.abort());
addEventListener("keydown", (event) => {
  if (event.target instanceof Element && event.target.closest("input, textarea, select, dialog")) return;
  if (event.key === "Escape" && document.querySelector(".panel")) find(".panel .close").click();
  if (event.key === "/" && document.querySelector(".search")) {
    event.preventDefault();
    find(".search").focus();
  }
});
draw();
keepLive();
