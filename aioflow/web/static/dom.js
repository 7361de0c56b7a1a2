// Pages describe what they show, and `render` changes the document to match, so focus and scrolling survive.
// Text is only ever set as text. The one exception is `html`, for Markdown that the server has made safe.

/**
 * @typedef {{isNode: true, tag: string, props: Props, children: Shown[], element?: Element}} Tag
 * @typedef {{tag?: undefined, text: string, element?: Text}} Words
 * @typedef {Tag | Words} Shown
 * @typedef {Tag | string | number | boolean | null | undefined | Child[]} Child
 * @typedef {Event & {target: HTMLInputElement}} Edit
 * @typedef {{
 *   drawn?(element: HTMLElement, isNew: boolean): unknown,
 *   onclick?(event: MouseEvent): unknown,
 *   oninput?(event: Edit): unknown,
 *   onchange?(event: Edit): unknown,
 *   onkeyup?(event: KeyboardEvent): unknown,
 *   [name: string]: unknown,
 * }} Props Attributes and handlers. `key` tells elements apart, and `drawn` is called after each drawing.
 */

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "path", "line", "text", "circle", "rect", "defs", "marker", "title"]);
const PROPERTIES = new Set(["value", "checked", "selected"]);
/** @type {WeakMap<Element, Shown[]>} */
const shownIn = new WeakMap();

/** @param {unknown} value @returns {value is Tag} */
const isTag = (value) => value instanceof Object && "isNode" in value;
/** @param {unknown} value @returns {value is Props} */
const isProps = (value) => value?.constructor === Object && !isTag(value);

/**
 * `h("a.button.primary", {href}, "Text")`. The attributes may be left out, and so may children that are false.
 * @param {string} selector @param {Props | Child} [first] @param {Child[]} rest @returns {Tag}
 */
export function h(selector, first, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = isProps(first) ? first : {};
  if (given.class) classes.push(String(given.class));
  const props = classes.length ? { ...given, class: classes.join(" ") } : given;
  return { isNode: true, tag: tag || "div", props, children: nodes(rest, given === first || first === undefined && !rest.length ? [] : nodes([first])) };
}

/**
 * A child that is left out keeps its place as empty text, so that its siblings are not built anew.
 * @param {unknown[]} children @param {Shown[]} found
 */
function nodes(children, found = []) {
  for (const child of children) {
    if (Array.isArray(child)) nodes(child, found);
    else found.push(isTag(child) ? child : { text: child || child === 0 ? String(child) : "" });
  }
  return found;
}

/** @param {Element} parent @param {Child[]} children */
export function render(parent, ...children) {
  /** @type {(() => unknown)[]} */
  const hooks = [];
  const next = nodes(children);
  // A patch that fails part of the way leaves no description behind, and the next one starts afresh.
  const before = shownIn.get(parent);
  shownIn.delete(parent);
  if (!before) parent.replaceChildren();
  patchChildren(parent, before ?? [], next, hooks);
  shownIn.set(parent, next);
  for (const hook of hooks) hook();
}

/** @param {Element} parent @param {Shown[]} before @param {Shown[]} after @param {(() => unknown)[]} hooks */
function patchChildren(parent, before, after, hooks) {
  after.forEach((node, at) => {
    const old = before.at(at), replaced = old?.element;
    if (old === node) return;
    const element = node.tag === undefined ? patchText(node, old) : patchTag(node, old, hooks);
    if (!replaced) parent.append(element);
    else if (element !== replaced) replaced.replaceWith(element);
  });
  for (const old of before.slice(after.length)) old.element?.remove();
}

/** @param {Words} node @param {Shown | undefined} old */
function patchText(node, old) {
  if (old?.tag !== undefined || !old?.element) return (node.element = document.createTextNode(node.text));
  if (old.text !== node.text) old.element.data = node.text;
  return (node.element = old.element);
}

/** @param {Tag} node @param {Shown | undefined} old @param {(() => unknown)[]} hooks */
function patchTag(node, old, hooks) {
  const kept = old?.tag === node.tag && old.props.key === node.props.key ? old : null;
  const element = (node.element = kept?.element ?? create(node.tag)), before = kept?.props ?? {}, after = node.props;
  patchChildren(element, kept?.children ?? [], node.children, hooks);
  for (const name in before) if (!(name in after)) setProp(element, name, null);
  for (const name in after) if (before[name] !== after[name]) setProp(element, name, after[name]);
  if (after.drawn) hooks.push(() => after.drawn?.(/** @type {HTMLElement} */ (element), !kept));
  return element;
}

/** @param {string} tag */
const create = (tag) => (SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag));

/** @param {Element} element @param {string} name @param {unknown} value */
function setProp(element, name, value) {
  if (name === "key" || name === "drawn") return;
  if (name === "html") element.innerHTML = String(value ?? "");
  else if (name.startsWith("on")) Reflect.set(element, name, value);
  else if (PROPERTIES.has(name)) Reflect.set(element, name, value ?? "");
  else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
  else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : String(value));
}

/** An element that is sure to be there. @param {string} selector @param {ParentNode} within */
export function find(selector, within = document) {
  const element = within.querySelector(selector);
  if (!(element instanceof HTMLElement)) throw new Error(`The page has no ${selector}.`);
  return element;
}
