// A try's log. It follows new lines, except while someone is reading earlier ones.

import { get, here, taskPath, withQuery } from "./api.js";
import { h, render } from "./dom.js";
import { isFinished, stamp } from "./format.js";
import { choices, drawingFault, empty } from "./widgets.js";

/**
 * @import {Query, Route} from "./api.js"
 * @typedef {{lines: Api.LogLine[], position?: string, top: number, mayGrow: boolean, isFollowed?: boolean, hasEnded?: boolean, isCut?: boolean}} Reading
 *   `top` is where the box was last scrolled to, to follow.
 */

const POLL_MS = 400;
const KEPT_LINES = 5000;
const NEAR_END = 8;
// oxlint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[\d;]*m/g;
/** @type {WeakMap<Element, Reading>} */
const readings = new WeakMap();

/** @param {{instance: Api.Instance}} data @param {Route} route */
export function log({ instance }, route) {
  const latest = instance.try_number, chosen = Math.min(parseInt(route.query.try ?? "") || latest, latest);
  if (!latest) return empty("No log yet", isFinished(instance.state) ? "The task did not run." : "The task has not started.");
  const address = `${taskPath(route.dag, route.run, route.task)}/logs/${chosen}`, query = { map_index: instance.map_index };
  const numbers = Array.from({ length: Math.min(latest, 8) }, (_, back) => latest - back).toReversed();
  const drawn = (/** @type {HTMLElement} */ box) => {
    const reading = readings.get(box) ?? { lines: [], top: 0, mayGrow: true };
    readings.set(box, reading);
    reading.mayGrow = chosen === latest && !isFinished(instance.state);
    if (!reading.isFollowed) follow(box, reading, address, query).catch((error) => render(box, drawingFault(error)));
  };
  // The address then names this try, so that the next one does not take its place under the reader's eyes.
  const onscroll = (/** @type {{target: HTMLElement}} */ { target: box }) => {
    const reading = readings.get(box);
    if (reading?.mayGrow && !route.query.try && isBeingRead(box, reading)) location.replace(here({ try: chosen }));
  };
  return [
    h(".titled",
      latest > 1 && choices("Try", "try", chosen === latest ? null : String(chosen), numbers.map((one) => [one === latest ? null : String(one), `Try ${one}`]), "from"),
      h(".grow"), h("a", { href: withQuery(`api/v2/${address}`, { ...query, full_content: true, format: "text" }), target: "_blank" }, "Whole log")),
    h(".log", { key: withQuery(address, query), role: "log", tabindex: 0, "aria-label": "Log", drawn, onscroll }),
    h("button.follow", { onclick: resume }, "Paused while you read. Follow the log"),
  ];
}

function resume() {
  const box = document.querySelector(".log");
  getSelection()?.removeAllRanges();
  box?.scrollTo(0, box.scrollHeight);
}

/** @param {HTMLElement} box @param {Reading} reading */
function isBeingRead(box, { top }) {
  const selection = getSelection();
  const isAbove = box.scrollTop < top - NEAR_END && box.scrollHeight - box.scrollTop - box.clientHeight > NEAR_END;
  return isAbove || Boolean(selection && !selection.isCollapsed && box.contains(selection.anchorNode));
}

/** Adds lines to the box for as long as it is shown and the try goes on. @param {HTMLElement} box @param {Reading} reading @param {string} address @param {Query} query */
async function follow(box, reading, address, query) {
  if (reading.hasEnded && !reading.mayGrow) return;
  [reading.isFollowed, reading.hasEnded] = [true, false];
  while (box.isConnected && !reading.hasEnded) {
    const wasLive = reading.mayGrow, isHeld = box.toggleAttribute("data-paused", isBeingRead(box, reading));
    /** @type {Api.Log | null} The frame says so if the server does not answer. */
    const piece = isHeld || (document.hidden && reading.position) ? null : await get(address, { ...query, tail: true, token: reading.position }).catch(() => null);
    if (piece && !isBeingRead(box, reading)) {
      if (piece.content.length || !reading.position) show(box, reading, piece);
      [reading.position, reading.hasEnded] = [piece.position, !wasLive];
    }
    if (!reading.hasEnded) await new Promise((wake) => setTimeout(wake, POLL_MS));
  }
  reading.isFollowed = false;
}

/** @param {HTMLElement} box @param {Reading} reading @param {Api.Log} piece */
function show(box, reading, piece) {
  const lines = [...(piece.truncated ? [] : reading.lines), ...piece.content];
  reading.isCut ||= piece.truncated || lines.length > KEPT_LINES;
  reading.lines = lines.slice(-KEPT_LINES);
  render(box, reading.isCut && h(".faint", "Earlier lines are in the whole log."), lines.length ? reading.lines.map(logLine) : h(".faint", "This try has written nothing."));
  box.scrollTop = box.scrollHeight;
  reading.top = box.scrollTop;
}

/** @param {Api.LogLine} line */
export const logLine = ({ timestamp, level, event }) =>
  h("div", { class: level }, timestamp && h("time", { title: timestamp }, stamp(timestamp).slice(11), " "),
    level && level !== "info" && h("b", level.toUpperCase(), " "), event.replace(COLOURS, "") || " ");
