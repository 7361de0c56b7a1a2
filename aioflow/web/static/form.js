// Modal forms. An error is shown at the field that it is about, and the focus moves there.

import { refresh } from "./api.js";
import { find, h, render } from "./dom.js";
import { messageOf, toast } from "./widgets.js";

/**
 * @import {Child, Props} from "./dom.js"
 * @typedef {Record<string, HTMLInputElement>} Inputs A form's controls, by name.
 * @typedef {{shown?: Child, ready: boolean}} Preview
 */

export class FieldError extends Error {
  /** @param {HTMLInputElement} control @param {string} message It is shown after the field's label. */
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

/**
 * A refusal by the server marks the control that is named as the body's field is. It also marks one whose `data-about`
 * has a line that the refusal quotes.
 * @param {string} label @param {Child} control @param {Child} [hint]
 */
export const field = (label, control, hint) => h("label.field", { "data-label": label }, h("span", label), control, hint && h("small", hint));
/** @param {string} label @param {Props} props */
export const option = (label, props) => h("label.option", { "data-label": label }, h("input", { type: "checkbox", ...props }), label);

/** A control's text, checked as JSON. It is not parsed, since that would round large numbers. @param {HTMLInputElement} control */
export function jsonIn(control, ifEmpty = "null") {
  const text = control.value.trim() || ifEmpty;
  try {
    JSON.parse(text);
  } catch (error) {
    throw new FieldError(control, `This is not JSON. ${messageOf(error)}`);
  }
  return text;
}

/** @param {HTMLFormElement} form */
const controlsOf = (form) => /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("input, select, textarea")]);

/** @param {HTMLFormElement} form @param {unknown} error */
function blamed(form, error) {
  if (error instanceof FieldError) return error;
  const message = messageOf(error);
  for (const control of controlsOf(form)) {
    const place = `body.${control.name}: `;
    if (message.startsWith(place)) return new FieldError(control, message.slice(place.length));
    if (control.dataset.about?.split("\n").some((words) => message.includes(words))) return new FieldError(control, message);
  }
  return null;
}

/** @param {FieldError} error */
function markField({ control, message }) {
  const holder = control.closest("fieldset") ?? control.closest("label") ?? control, note = document.createElement("p");
  const label = (holder.querySelector("legend")?.textContent ?? holder.dataset.label ?? control.name).replace(/ \*$/, "");
  Object.assign(note, { id: "field-error", role: "alert", textContent: `${label}: ${message}` });
  holder.after(note);
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-describedby", note.id);
  control.closest("details")?.setAttribute("open", "");
  control.focus({ preventScroll: true });
  note.scrollIntoView({ block: "center" });
}

/** @param {HTMLFormElement} form */
function unmark(form) {
  form.querySelector("#field-error")?.remove();
  for (const control of controlsOf(form)) for (const name of ["aria-invalid", "aria-describedby"]) control.removeAttribute(name);
}

/**
 * Only one is open at a time.
 * @param {object} form
 * @param {string} form.title
 * @param {Child} form.body
 * @param {string} form.verb The text of its button.
 * @param {boolean} [form.danger]
 * @param {(inputs: Inputs) => unknown} form.submit It may give text to say. If it throws, the form stays open.
 * @param {(inputs: Inputs) => Promise<Preview>} [form.preview] Shown under the fields, again after each change.
 * @param {() => unknown} [form.after] Called once it has been submitted and closed.
 */
export function dialog({ title, body, verb, danger, submit, preview, after }) {
  if (document.querySelector("dialog[open]")) return;
  const element = document.createElement("dialog"), fields = h(".fields", body);
  const form = () => /** @type {HTMLFormElement} */ (find("form", element));
  const inputs = () => Object.fromEntries(controlsOf(form()).map((control) => [control.name, control]));
  let problem = "", busy = false, latest = 0, isClicked = false;
  /** @type {Preview} */
  let previewed = { ready: !preview };

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    unmark(form());
    [busy, problem] = [true, ""];
    draw();
    try {
      const invalid = controlsOf(form()).find((control) => control.willValidate && !control.validity.valid);
      if (invalid) throw new FieldError(invalid, invalid.validationMessage);
      const said = await submit(inputs());
      element.close();
      element.remove();
      if (typeof said === "string") toast(said);
      refresh();
      after?.();
    } catch (error) {
      const ofField = element.open && blamed(form(), error);
      if (ofField) markField(ofField);
      else if (element.open) problem = messageOf(error);
      else toast(messageOf(error), true);
    }
    busy = false;
    draw();
  }

  async function onchange() {
    if (!preview) return;
    const turn = ++latest;
    previewed = { ...previewed, ready: false };
    draw();
    const [result, refusal] = await preview(inputs()).then((shown) => [shown, ""], (error) => [{ ready: false }, messageOf(error)]);
    if (turn !== latest) return;
    [previewed, problem] = /** @type {[Preview, string]} */ ([result, refusal]);
    draw();
  }

  function draw() {
    render(element, h("form", { onsubmit, onchange, novalidate: true },
      h("h2", title), fields, h("div", { "aria-live": "polite" }, previewed.shown),
      // The footer stays in sight, however long the form is.
      h("footer",
        problem && h("p.notice.problem", { role: "alert" }, problem),
        h("button", { type: "button", onclick: () => element.close() }, "Close"),
        h("button", { class: danger ? "danger" : "primary", disabled: !previewed.ready, "aria-busy": busy }, verb))));
  }

  // The second half of the double click that opened it must not press whatever now lies under the pointer.
  element.addEventListener("click", (event) => {
    isClicked ||= event.detail < 2;
    if (isClicked) return;
    event.preventDefault();
    event.stopPropagation();
  }, { capture: true });
  element.setAttribute("aria-label", title);
  element.addEventListener("close", () => element.remove());
  draw();
  document.body.append(element);
  element.showModal();
  onchange();
}
