// The frame: which view the address names, and when it is fetched again.

import { asFailure, Failure, get } from "./api.js";
import { channelsView } from "./channels.js";
import { clientsView } from "./clients.js";
import { byId, h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { viewFailed, viewLeft, viewLoaded, watchHealth } from "./health.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { overviewView } from "./overview.js";
import { button, heading, notice } from "./parts.js";
import { queuesView } from "./queues.js";
import { schedulesView, setAsideView } from "./records.js";
import { address, currentRoute, enterHistoryEntry } from "./route.js";
import { tenantsView } from "./tenants.js";

/**
 * @typedef {import("./route.js").Route} Route
 * @typedef {import("./route.js").View} View
 */

const leastPause = 2000;
const typingPause = 300;

/** @type {{databases: string[], upstream_database: string}} */
let server = { databases: [], upstream_database: "" };

/** @type {Map<string, {title: string, load: View, inDatabase?: boolean}>} */
const views = new Map([
  ["", { title: "Overview", load: overviewView }],
  ["queues", { title: "Queues", load: (route) => (route.id ? tenantsView(route) : queuesView(route)), inDatabase: true }],
  ["jobs", { title: "Jobs", load: (route) => (route.id ? jobView(route) : jobsView(route)), inDatabase: true }],
  ["schedules", { title: "Schedules", load: schedulesView, inDatabase: true }],
  ["set-aside", { title: "Set aside", load: setAsideView, inDatabase: true }],
  ["clients", { title: "Clients", load: clientsView }],
  ["channels", { title: "Channels", load: channelsView }],
]);

let database = ""; // the last one shown
let latest = 0; // numbers the loads, so that a slow one cannot overwrite a later one
/** @type {number|undefined} */
let timer;
/** @type {(() => import("./dom.js").Child[])|undefined} missing until the current address has loaded */
let draw;
/** @type {number|undefined} where to scroll once it has */
let returnTo;

/** @type {(route: Route) => void} */
function drawFrame(route) {
  const view = views.get(route.view);
  if (view?.inDatabase) database = route.database || database;
  document.title = [route.id, view?.title, route.database, "pgherald"].filter(Boolean).join(" · ");
  patch(
    byId("views"),
    [...views].map(([name, { title, inDatabase }]) =>
      h("a", { href: address([name, inDatabase ? database : ""]), "aria-current": name === route.view && "page" }, title),
    ),
  );
  /** @type {(event: Event) => void} */
  const onchange = (event) => {
    location.hash = address([route.view, /** @type {HTMLSelectElement} */ (event.target).value]);
  };
  const options = [...new Set([...server.databases, database])].map((name) =>
    h("option", { value: name, selected: name === database }, name),
  );
  patch(byId("database"), [
    Boolean(view?.inDatabase && database) && h("label", {}, "Database", h("select", { onchange, value: database }, options)),
  ]);
}

/** @type {View} */
async function load(route) {
  const view = views.get(route.view);
  if (!view) throw new Failure("There is no such view", "Choose one above.");
  if (!view.inDatabase) return view.load(route);
  const turn = latest;
  if (!draw) server = await get("databases");
  if (!route.database) {
    route.database = database || server.databases[0] || server.upstream_database;
    if (turn === latest) location.replace(address([route.view, route.database], route.query));
  }
  return view.load(route);
}

/** @type {(route: Route, failure: Failure) => void} */
function showFailure(route, failure) {
  if (draw) {
    viewFailed(failure);
    return;
  }
  const title = views.get(route.view)?.title ?? "Not found";
  patch(byId("view"), [heading(title, button("Try again", update)), notice(sentence(failure.message), failure.hint)]);
}

/** @type {() => Promise<void>} */
async function update() {
  clearTimeout(timer);
  const [route, turn, began] = [currentRoute(), ++latest, performance.now()];
  let pause = leastPause;
  try {
    const loaded = await load(route);
    if (turn !== latest) return;
    // A view that is slow to load is asked for less often, and one that nobody sees not at all.
    pause = Math.min(30_000, Math.max(leastPause, 10 * (performance.now() - began)));
    draw = loaded;
    viewLoaded();
    patch(byId("view"), draw());
    if (returnTo !== undefined) scrollTo(0, returnTo);
    returnTo = undefined;
  } catch (error) {
    if (turn !== latest) return;
    showFailure(route, asFailure(error));
  }
  byId("view").removeAttribute("aria-busy");
  drawFrame(route);
  timer = setTimeout(() => document.hidden || update(), pause);
}

/** @type {() => void} what is on the screen no longer belongs to the address */
function outdate() {
  clearTimeout(timer);
  latest++;
  draw = undefined;
  viewLeft();
  byId("view").setAttribute("aria-busy", "true");
}

/** @type {string|undefined} */
let place;

/** @type {() => Promise<void>} */
function navigate() {
  document.querySelector("dialog")?.close(); // its question was about the view that is left
  const route = currentRoute();
  const next = address([route.view, route.database, route.id], { before: route.query.before });
  returnTo = enterHistoryEntry(returnTo ?? scrollY);
  outdate();
  drawFrame(route);
  // A new filter keeps the form, and the focus in it.
  if (next !== place) {
    byId("view").replaceChildren(heading(views.get(route.view)?.title ?? ""), notice("Loading…"));
    if (place !== undefined && !byId("database").contains(document.activeElement)) byId("view").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  place = next;
  return update();
}

addEventListener("hashchange", navigate);
addEventListener("refresh", update);
addEventListener("redraw", () => draw && patch(byId("view"), draw()));
addEventListener("refilter", () => {
  outdate();
  timer = setTimeout(update, typingPause);
});
document.addEventListener("visibilitychange", () => document.hidden || update());
await Promise.all([watchHealth(), navigate()]);
