import { asFailure } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { absolute, count, counted, relative, statusName } from "./format.js";
import { clusterName } from "./health.js";
import { address, refilter, refresh } from "./route.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @template Row
 * @typedef {[heading: string, cell: (row: Row) => Child|Child[], style?: string]} Column
 */

/** @type {<Row>(name: string, rows: Row[], key: (row: Row) => string|number, columns: Column<Row>[]) => HTMLElement} */
export function table(name, rows, key, columns) {
  const headings = columns.map(([heading, , style]) => h("th", { scope: "col", class: style }, heading));
  const body = rows.map((row) =>
    h(
      "tr",
      { "data-key": key(row) },
      columns.map(([heading, cell, style]) => h("td", { class: style, "data-label": heading }, cell(row) || null)),
    ),
  );
  return h("div", { class: "card rows" }, h("table", { "aria-label": name }, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, body)));
}

/** @type {(title: string, ...tools: Child[]) => HTMLElement} */
export const heading = (title, ...tools) => h("div", { class: "heading" }, h("h1", {}, title), h("div", { class: "tools" }, tools));

/** @type {(title: string, ...advice: Child[]) => HTMLElement} stands where there is nothing to show, and says what to do */
export const notice = (title, ...advice) => h("div", { class: "card notice" }, h("h2", {}, title), h("p", {}, advice));

/** @type {(text: string) => HTMLElement} */
export const code = (text) => h("code", {}, text);

/** @type {(href: string, ...text: Child[]) => HTMLElement} */
export const link = (href, ...text) => h("a", { href }, text);

/** @type {(status: string) => HTMLElement} */
export const badge = (status) => h("span", { class: `badge ${status}` }, statusName(status));

/** @type {(time: string|null) => Child} */
export const when = (time) => time && h("time", { datetime: time, title: absolute(time) }, relative(time));

/** @type {(event: MouseEvent) => boolean} by then another button may stand under the pointer */
const isRepeatedClick = (event) => event.detail > 1;

/** @type {(text: string, onclick: () => unknown, attributes?: import("./dom.js").Attributes) => HTMLElement} */
export const button = (text, onclick, attributes) =>
  h("button", { type: "button", onclick: (event) => isRepeatedClick(event) || onclick(), ...attributes }, text);

/** @type {(label: string, name: string, value: string|number|null|undefined, attributes?: import("./dom.js").Attributes) => HTMLElement} */
export const field = (label, name, value, attributes) =>
  h("label", {}, label, h("input", { name, value: value ?? "", autocomplete: "off", autocapitalize: "off", ...attributes }));

/** @type {(name: string, choices: [text: Child[], href: string, current: boolean][]) => HTMLElement} */
export const tabs = (name, choices) =>
  h(
    "nav",
    { class: "tabs", "aria-label": name },
    choices.map(([text, href, current]) => h("a", { href, "aria-current": current && "true" }, text)),
  );

/** @type {(form: HTMLFormElement) => Record<string, string>} */
const valuesOf = (form) => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));

/**
 * filterForm keeps the address in step with its fields, so that they never show a filter that is not in force.
 * @type {(...fields: Child[]) => HTMLElement}
 */
export function filterForm(...fields) {
  /** @type {(event: Event) => void} */
  const oninput = (event) => refilter(valuesOf(/** @type {HTMLFormElement} */ (event.currentTarget)));
  return h("form", { class: "filter", "data-key": "filter", oninput, onsubmit: (event) => event.preventDefault() }, fields);
}

/** @type {(shown: number, total: number, noun: string, detail?: string) => HTMLElement} */
export const summary = (shown, total, noun, detail) =>
  h("span", { class: "faint" }, shown < total && `The first ${count(shown)} of `, counted(total, noun), detail ? `: ${detail}` : null);

/** @type {(route: import("./route.js").Route, next: number|null) => HTMLElement} */
export function pager(route, next) {
  /** @type {(before: number|null) => string} */
  const page = (before) => address([route.view, route.database], { ...route.query, before });
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    h("span", {}, route.query.before && link(page(null), "← Newest")),
    h("span", {}, next && link(page(next), "Older →")),
  );
}

/** @type {number|undefined} */
let toastTimer;

/** @type {(text: string, stays?: boolean, tool?: Child) => void} */
export function toast(text, stays = false, tool = button("Close", () => patch(byId("toast"), []))) {
  clearTimeout(toastTimer);
  patch(byId("toast"), [h("span", {}, text), tool]);
  if (!stays) toastTimer = setTimeout(() => patch(byId("toast"), []), 8000);
}

/** @type {(work: () => Promise<string|undefined>) => Promise<void>} runs a change, and shows how it ended */
export async function act(work) {
  try {
    const outcome = await work();
    if (outcome) toast(outcome);
  } catch (error) {
    const { outcome, message, hint } = asFailure(error);
    toast(`${outcome}: ${message}. ${hint}`, true);
  }
  refresh();
}

/**
 * ask shows a dialog, and returns the values of its fields, or null if it was dismissed.
 * @type {(title: string, confirm: string, ...content: Child[]) => Promise<Record<string, string>|null>}
 */
export function ask(title, confirm, ...content) {
  if (document.querySelector("dialog[open]")) return Promise.resolve(null);
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-labelledby": "question" }));
  // The focus starts in the first field, or else on the harmless button.
  const yes = h("button", { class: "primary", value: "yes", onclick: (event) => !isRepeatedClick(event) }, confirm);
  const buttons = [button("Back", () => dialog.close()), yes];
  // The dialog covers the header, and two clusters may have databases, queues and ids alike.
  const cluster = clusterName() && h("p", { class: "faint" }, `On the cluster ${clusterName()}`);
  const question = h("h2", { id: "question" }, title);
  const form = h("form", { method: "dialog" }, question, cluster, content, h("div", { class: "tools" }, buttons));
  document.body.appendChild(dialog).append(form);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? valuesOf(/** @type {HTMLFormElement} */ (form)) : null);
    };
  });
}
