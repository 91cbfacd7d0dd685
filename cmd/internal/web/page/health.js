// Whether what the page shows can be believed, and the banner that says when it cannot.

import { asFailure, get } from "./api.js";
import { drawClusters } from "./clusters.js";
import { byId, h, patch } from "./dom.js";
import { duration, sentence } from "./format.js";
import { redraw } from "./route.js";

/** @typedef {{kind: string, message: string, hint: string}} Outage */

// Together these keep the news of a frozen process within 10 s.
const pause = 2000;
const patience = 5000;

/** @type {{outages: Outage[], admin: boolean, clusters?: import("./clusters.js").Cluster[]}} */
let status = { outages: [], admin: false };
/** @type {import("./api.js").Failure|undefined} why the last request for the status failed */
let silence;
/** @type {{at: number, due: number, failure?: import("./api.js").Failure}|undefined} when the view was fetched, and will be again */
let shown;

/** @type {() => boolean} */
export const isAdmin = () => status.admin;

/** @type {() => boolean} */
export const postgresIsAway = () => status.outages.some(({ kind }) => kind === "postgres");

/** @type {() => {message: string, hint: string}|undefined} */
function whyStale() {
  const overdue = shown && Date.now() > shown.due + patience;
  return silence ?? shown?.failure ?? (overdue ? { message: "This view is slow to load", hint: "" } : undefined);
}

/** @type {() => boolean} */
export const isStale = () => whyStale() !== undefined;

/** @type {() => void} */
function drawBanner() {
  const stale = whyStale();
  const age = shown && `What you see is ${duration(Math.max(1, (Date.now() - shown.at) / 1000))} old. `;
  const outages = silence ? [] : status.outages;
  patch(byId("stale"), [
    ...outages.map(({ message, hint }) => h("p", { class: "outage", title: message }, `${message}. ${hint}`)),
    // A screen reader would otherwise announce each second.
    stale && h("p", {}, h("span", { "aria-live": "off" }, age), outages.length === 0 && `${sentence(stale.message)}. ${stale.hint}`),
  ]);
}

/** @type {(nextIn: number) => void} */
export function viewLoaded(nextIn) {
  shown = { at: Date.now(), due: Date.now() + nextIn };
  drawBanner();
}

/** @type {(failure: import("./api.js").Failure) => void} */
export function viewFailed(failure) {
  if (shown) shown.failure = failure;
  drawBanner();
}

/** @type {() => void} */
export function viewLeft() {
  shown = undefined;
  drawBanner();
}

/** @type {() => Promise<void>} */
async function askStatus() {
  const before = JSON.stringify(status);
  try {
    status = await get("status", {}, { timeout: patience });
    silence = undefined;
  } catch (error) {
    silence = asFailure(error);
  }
  drawBanner();
  drawClusters(status.clusters ?? []);
  if (JSON.stringify(status) !== before) redraw();
}

/** @type {() => Promise<void>} resolves after the first answer, and goes on asking */
export async function watchHealth() {
  setInterval(() => {
    drawBanner();
    if (isStale()) redraw(); // so that times go on ageing
  }, 1000);
  const poll = async () => {
    if (!document.hidden) await askStatus();
    setTimeout(poll, pause);
  };
  await poll();
}
