// Reading a list that may be very long. The server tests one slice of it for each call, so the page shows what the
// first slice has, and goes on looking until it is full or the list has ended.

import { get, redraw, withQuery } from "./api.js";
import { isFiltered, PAGE_SIZE, offsetOf } from "./list.js";

/**
 * @import {Query, Route} from "./api.js"
 * @import {Tally} from "./list.js"
 * @typedef {{total_entries: number, total_entries_limit?: number, next_scan?: string, isLooking?: boolean} & Record<string, any>} Slice
 * @typedef {{key: string, shown: Slice, until: number, error?: unknown}} Search It is made again after `until`.
 */

// A long search is repeated, to keep its page live, once so many times its own length has passed.
const REST = 10;

/** @type {Search | null} */
let latest = null;
let interruptions = 0, lastKey = "";
for (const name of ["refresh", "hashchange"]) {
  addEventListener(name, () => {
    latest = null;
    interruptions += 1;
  });
}

/**
 * The page of a list that the address asks for. While it says `isLooking`, it is added to and drawn again.
 * @param {string} address @param {string} field Where the reply has its entries. @param {Query} query @param {Route} route
 * @param {(entry: any) => string} [idOf] With this, likely matches are shown ahead of their slices.
 * @returns {Promise<any>}
 */
export async function scan(address, field, query, route, idOf) {
  const offset = offsetOf(route), key = withQuery(address, { ...query, offset }), began = performance.now(), seen = interruptions;
  const before = latest?.key === key ? latest : null;
  if (before?.error) {
    latest = null;
    throw before.error;
  }
  if (before && began < before.until) return before.shown;

  /** @returns {Promise<unknown[]>} A refusal is left for the slices to report. */
  const guess = async () => (idOf && isFiltered(route) && !offset && !before
    ? get(address, { ...query, scan: "named", limit: PAGE_SIZE }).then((page) => page[field], () => []) : []);
  // A new search asks for both at once. One that is repeated needs no guesses if its first slice is enough.
  const guessed = key === lastKey ? null : guess();
  lastKey = key;
  /** @type {Slice} */
  const found = await get(address, { ...query, scan: "start", limit: PAGE_SIZE, offset });
  const isDone = () => !found.next_scan || found[field].length >= PAGE_SIZE;
  latest = null;
  if (isDone()) return found;
  const early = await (guessed ?? guess());
  if (seen !== interruptions) return { ...found, isLooking: true };
  // What the last search found stays until this one has ended.
  /** @type {Search} */
  const search = (latest = { key, shown: before?.shown ?? { ...found, isLooking: true }, until: Infinity });

  async function goOn() {
    while (search === latest && !isDone()) {
      if (!before) {
        const ids = new Set(idOf && found[field].map(idOf)), entries = [...found[field], ...early.filter((one) => !ids.has(idOf?.(one)))];
        show({ [field]: entries.slice(0, PAGE_SIZE), total_entries: Math.max(found.total_entries, entries.length), isLooking: true });
      }
      /** @type {Slice} */
      const next = await get(address, { ...query, scan: found.next_scan, limit: PAGE_SIZE - found[field].length, offset: Math.max(0, offset - found.total_entries) });
      const total = found.total_entries + next.total_entries;
      Object.assign(found, { [field]: [...found[field], ...next[field]], total_entries: total, total_entries_limit: next.next_scan && total, next_scan: next.next_scan });
    }
    search.until = performance.now() + REST * (performance.now() - began);
    show({ isLooking: false });
  }

  /** @param {object} changes */
  function show(changes) {
    Object.assign(search.shown, found, changes);
    if (search === latest) redraw();
  }

  goOn().catch((error) => (search.error = error));
  return search.shown;
}

/**
 * Counts a list's matches, a slice at a time. It says nothing until it has found one, or has ended.
 * @param {string} address @param {Query} query @returns {AsyncGenerator<Tally, void>}
 */
export async function* tally(address, query) {
  /** @returns {Promise<Slice>} */
  const read = (/** @type {string} */ position) => get(address, { ...query, scan: position, limit: 1 });
  let slice = await read("start"), many = slice.total_entries;
  const least = many || !slice.next_scan ? 0 : (await read("named")).total_entries;
  while (slice.next_scan) {
    if (many || least) yield { many: Math.max(many, least), isCounting: true };
    slice = await read(slice.next_scan);
    many += slice.total_entries;
  }
  yield { many, isCounting: false };
}
