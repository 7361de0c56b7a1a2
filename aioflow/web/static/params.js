// The controls for params, in the forms that trigger a run and that answer a request. Each sends what it shows.

import { h } from "./dom.js";
import { field, FieldError, jsonIn, option } from "./form.js";
import { jsonAt } from "./json.js";

/**
 * @import {Child} from "./dom.js"
 * @import {Inputs} from "./form.js"
 * @typedef {{
 *   type?: string | string[], enum?: unknown[], values_display?: Record<string, unknown>, title?: string, format?: string,
 *   examples?: unknown[], minimum?: number,
 * }} Schema
 * @typedef {{value: unknown, required: boolean, description: string | null, schema: Schema}} Param
 * @typedef {{shown: Child, initial: string, toJson(control: HTMLInputElement): string}} Control
 */

const MASK = "***";
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;

/**
 * `read` gives each param's name with its value as JSON.
 * @param {Record<string, Param>} params @param {Record<string, unknown>} suggested Values to show in place of the defaults.
 */
export function paramFields(params, suggested = {}) {
  const fields = Object.entries(params).map(([name, param], at) =>
    paramField(name, param, `param${at}`, Object.hasOwn(suggested, name) ? jsonAt(suggested, name, 2) : null));
  return { shown: fields.map((one) => one.shown), read: (/** @type {Inputs} */ inputs) => fields.flatMap((one) => one.read(inputs)) };
}

/** @param {string} name @param {Param} param @param {string} id @param {string | null} suggestion @returns {{shown: Child, read(inputs: Inputs): [string, string][]}} */
function paramField(name, param, id, suggestion) {
  const { schema, description } = param, json = suggestion ?? jsonAt(param, "value", 2), label = schema.title ?? name;
  const types = [schema.type ?? (param.value === null ? "string" : typeof param.value)].flat();
  const hasValue = !param.required || suggestion !== null, isRequired = param.required && !types.includes("null");
  const props = { name: id, "data-about": `'${name}' does not fit\n'${name}' has no default` };
  if (types.length === 1 && types[0] === "boolean" && !schema.enum) {
    return {
      shown: h(".field", option(label, { ...props, checked: json === "true" }), description && h("small", description)),
      read: (inputs) => [[name, String(inputs[id].checked)]],
    };
  }
  const control = controlFor(schema, types, hasValue ? json : "", { ...props, required: isRequired });
  const hasSecret = suggestion === null && json.includes(MASK);
  const hint = [description, hasSecret && "Its default holds a secret, which applies if you leave this alone."].filter(Boolean).join(" ");
  return {
    shown: field(`${label}${isRequired ? " *" : ""}`, control.shown, hint),
    read({ [id]: input }) {
      if (hasValue && input.value === control.initial) return hasSecret ? [] : [[name, json]];
      if (hasSecret && input.value.includes(MASK)) throw new FieldError(input, `This still has ${MASK} where a secret was. Write it out in full.`);
      return [[name, control.toJson(input)]];
    },
  };
}

/** @param {Schema} schema @param {string[]} types @param {string} json "" for no value. @param {{required: boolean}} props @returns {Control} */
function controlFor(schema, types, json, props) {
  const [type, ...others] = types.filter((one) => one !== "null"), isNullable = types.includes("null");
  const value = JSON.parse(json || "null"), isOnly = (/** @type {string[]} */ ...names) => !others.length && names.includes(type);
  const allowed = schema.enum ?? (isOnly("boolean") ? [null, true, false] : null);
  if (allowed) {
    const values = allowed.map((_, at) => jsonAt(/** @type {Record<string, unknown>} */ (/** @type {object} */ (allowed)), String(at), 2));
    const initial = values.includes(json) ? json : "", isKnown = Boolean(initial) || json === "null";
    const text = (/** @type {unknown} */ one, /** @type {number} */ at) =>
      String(schema.values_display?.[String(one)] ?? (one === null ? "None" : typeof one === "string" ? one : values[at]));
    const shown = h("select", { ...props, required: !isKnown && !isNullable, value: initial },
      !initial && h("option", { value: "" }), allowed.map((one, at) => h("option", { value: values[at] }, text(one, at))));
    return { shown, initial, toJson: (select) => select.value || "null" };
  }
  if (isOnly("string") && (value === null || typeof value === "string")) {
    // A box reports its line ends so, whatever it was given.
    const initial = (value ?? "").replace(/\r\n?/g, "\n");
    const isDay = schema.format === "date" && /^(\d{4}-\d\d-\d\d)?$/.test(initial);
    const placeholder = schema.format === "date-time" ? "2030-01-31T08:00:00Z" : schema.examples?.[0];
    const shown = h(schema.format === "multiline" || initial.includes("\n") ? "textarea" : "input", { ...props, type: isDay && "date", placeholder, value: initial });
    return { shown, initial, toJson: ({ value: text }) => (!text && isNullable ? "null" : JSON.stringify(text)) };
  }
  const initial = value === null ? "" : json;
  if (isOnly("integer", "number") && (value === null || typeof value === "number")) {
    // Not a box of the type "number", whose arrows and wheel round a large value.
    const shown = h("input", { ...props, required: !isNullable && Boolean(schema.type), inputmode: Number(schema.minimum) >= 0 && "decimal", value: initial });
    return { shown, initial, toJson: numberIn };
  }
  return { shown: h("textarea", { ...props, rows: Math.min(8, initial.split("\n").length + 1), placeholder: "JSON", value: initial }), initial, toJson: jsonIn };
}

/** @param {HTMLInputElement} input */
function numberIn(input) {
  const text = input.value.trim().replace(/^(-?)0+(?=\d)/, "$1").replace(/^(-?)\./, (_, sign) => `${sign}0.`);
  if (text && !JSON_NUMBER.test(text)) throw new FieldError(input, "This is not a number.");
  return text || "null";
}
