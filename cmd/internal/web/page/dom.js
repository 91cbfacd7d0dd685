// Names, arguments and errors come from users, so they reach the document as text nodes only.

/**
 * @typedef {Node|string|number|false|null|undefined} Child
 * @typedef {Record<string, string|number|boolean|null|undefined|((event: any) => unknown)>} Attributes
 */

const handlers = /** @type {const} */ (["onclick", "onchange", "oninput", "onsubmit", "onpointermove", "onpointerleave"]);

/**
 * h makes an element. A function is a handler, and an attribute that is false or missing is left out.
 * @param {string} tag with the prefix "svg:" for an element of a chart
 * @param {Attributes} attributes
 * @param {(Child|Child[])[]} children
 * @returns {HTMLElement}
 */
export function h(tag, attributes = {}, ...children) {
  const made = tag.startsWith("svg:") ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(made, name, value);
    else if (value !== false && value != null) made.setAttribute(name, value === true ? "" : String(value));
  }
  made.append(...nodes(children.flat()));
  return /** @type {HTMLElement} */ (made);
}

/** @type {(children: Child[]) => Node[]} */
function nodes(children) {
  return children
    .filter((child) => child !== false && child != null)
    .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * patch gives parent these children, and keeps the nodes that it can. So a refresh
 * disturbs neither the focus, nor a selection, nor what is being typed.
 * @type {(parent: Node, children: Child[]) => void}
 */
export function patch(parent, children) {
  const wanted = nodes(children);
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.appendChild(next);
    else if (old.nodeName !== next.nodeName || keyOf(old) !== keyOf(next)) old.replaceWith(next);
    else if (old instanceof Element && next instanceof Element) update(old, next);
    else if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** @type {(node: Node) => string|null} a focused button must not come to stand for another row */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** @type {(old: Element, next: Element) => void} */
function update(old, next) {
  const value = next.getAttribute("value");
  // A filter always shows what is in force. Any other field keeps what is being typed.
  const mustShow = old.getAttribute("value") !== value || old.matches(".filter input");
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of handlers) Reflect.set(old, name, Reflect.get(next, name));
  patch(old, [...next.childNodes]);
  const isField = old instanceof HTMLInputElement || old instanceof HTMLSelectElement;
  if (isField && mustShow && old.value !== value) old.value = value ?? "";
}
