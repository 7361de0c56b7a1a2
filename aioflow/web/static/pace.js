// How long a page rests between readings of the state, so that it is live and yet does not slow the engine.
// The work is reckoned from what was read. The time taken would mislead: most of it is waiting when the engine is busy.

const SHARE = 1 / 20;
// The server's work in milliseconds: for a call, for a character of its reply, and for counting a mapped instance.
const [CALL_MS, CHARACTER_MS, INSTANCE_MS] = [1.5, 1 / 20_000, 1 / 2000];
// A search of the whole store shows only in the time taken, so that counts a little too.
const TIMES_TAKEN = 3;
const [SHORTEST_MS, LONGEST_MS] = [100, 5000];
// After a quiet spell, this much rest is waived, so that a few changes in a row all show at once.
const WAIVED_MS = 300;

let work = 0;
let restUntil = 0;

/** @param {string} text */
export function noteReply(text) {
  work += CALL_MS + text.length * CHARACTER_MS;
}

/** @param {Api.Grid} grid */
export function noteGrid(grid) {
  for (const { cells } of grid.dag_runs) {
    for (const [, , , , counts] of Object.values(cells)) {
      for (const state in counts) work += counts[state] * INSTANCE_MS;
    }
  }
  return grid;
}

/** The milliseconds to rest after a reading that took so long. @param {number} taken */
export function restAfter(taken) {
  const now = performance.now();
  const owed = Math.max(SHORTEST_MS, work / SHARE, taken * TIMES_TAKEN);
  restUntil = Math.min(Math.max(restUntil, now - WAIVED_MS) + owed, now + LONGEST_MS);
  work = 0;
  return restUntil - now;
}

/** What the user asks for is never held up. */
export function forgive() {
  restUntil = 0;
}
