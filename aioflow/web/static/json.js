// JSON whose numbers keep their spelling. JavaScript rounds integers past 2^53, and writes 1.0 as 1.

const MAY_BE_RESPELT = /[:,[]-?(\d{16}|\d+\.0[,\]}])/;
/** @type {WeakMap<object, Map<string, string>>} */
const spellings = new WeakMap();

/** @param {string} text */
export function parse(text) {
  // Reading with a reviver takes several times as long.
  return MAY_BE_RESPELT.test(text) ? JSON.parse(text, noteSpelling) : JSON.parse(text);
}

/** @this {object} @param {string} key @param {unknown} value @param {{source: string}} [context] */
function noteSpelling(key, value, context) {
  if (typeof value === "number" && context && context.source !== String(value)) {
    spellings.set(this, (spellings.get(this) ?? new Map()).set(key, context.source));
  }
  return value;
}

/** @this {object} @param {string} key @param {unknown} value */
function asSpelt(key, value) {
  const spelling = spellings.get(this)?.get(key);
  return spelling ? Reflect.get(JSON, "rawJSON")(spelling) : value;
}

/**
 * One member of something that `parse` gave, as JSON.
 * @template {object} T @param {T} holder @param {keyof T & string} key @param {number} [indent] @returns {string}
 */
export const jsonAt = (holder, key, indent) => spellings.get(holder)?.get(key) ?? JSON.stringify(holder[key] ?? null, asSpelt, indent);

/** An object's members, each as JSON. @param {Record<string, unknown>} values @returns {[string, string][]} */
export const membersOf = (values) => Object.keys(values).map((name) => [name, jsonAt(values, name)]);

/** An object, from members that are JSON already. @param {[string, string][]} members */
export const objectOf = (members) => `{${members.map(([name, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;
