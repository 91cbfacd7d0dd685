// Whether what the page shows can be believed, and the banner that says when it cannot.

import { asFailure, get } from "./api.js";
import { drawClusters } from "./clusters.js";
import { byId, h, patch } from "./dom.js";
import { duration, sentence } from "./format.js";
import { redraw, refresh } from "./route.js";

/** @typedef {{kind: string, message: string, hint: string}} Outage */

// Together these keep the news of a frozen process within 10 s.
const pause = 2000;
const patience = 5000;
/** A view that is slow to load is fetched less often. From this age on, the banner says so. */
const oldAge = 10_000;

/** @type {{outages: Outage[], admin: boolean, clusters?: import("./clusters.js").Cluster[]}} */
let status = { outages: [], admin: false };
/** @type {import("./api.js").Failure|undefined} why the last request for the status failed */
let silence;
/** @type {{at: number, failure?: import("./api.js").Failure}|undefined} when the view was fetched */
let shown;

/** @type {() => boolean} */
export const isAdmin = () => status.admin;

/** @type {() => string|undefined} on a server that has several */
export const clusterName = () => status.clusters?.find(({ shown }) => shown)?.name;

/** @type {() => boolean} */
export const postgresIsAway = () => status.outages.some(({ kind }) => kind === "postgres");

/** @type {() => {message: string, hint: string}|undefined} */
function whyStale() {
  const overdue = shown && Date.now() - shown.at > oldAge;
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

/** @type {() => void} */
export function viewLoaded() {
  shown = { at: Date.now() };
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

/** @type {() => string} */
const situation = () => [silence === undefined, ...status.outages.map(({ kind }) => kind)].join();

/** @type {() => Promise<void>} */
async function askStatus() {
  const before = situation();
  try {
    status = await get("status", {}, { timeout: patience });
    silence = undefined;
  } catch (error) {
    silence = asFailure(error);
  }
  drawBanner();
  drawClusters(status.clusters ?? []);
  if (situation() !== before && !silence) refresh(); // the view may be in a long pause
  redraw();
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
