import { withQuery } from "./api.js";

/**
 * A route is the part of the address after #, as in #/jobs/DATABASE/ID?status=failed.
 * @typedef {{view: string, database: string, id: string, query: Record<string, string>}} Route
 *
 * A view fetches what it shows, and returns a function that draws it.
 * @typedef {(route: Route) => Promise<() => import("./dom.js").Child[]>} View
 */

/** @type {(part: string) => string} */
function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // a stray percent sign
  }
}

/** @type {() => Route} */
export function currentRoute() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const [view = "", database = "", id = ""] = path.split("/").map(decode);
  return { view, database, id, query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

/** @type {(path: (string|number|undefined)[], query?: import("./api.js").Query) => string} */
export const address = (path, query) => withQuery(`#/${path.flatMap((part) => (part ? [encodeURIComponent(part)] : [])).join("/")}`, query);

/** @type {() => void} fetches the current view again */
export const refresh = () => void dispatchEvent(new Event("refresh"));

/** @type {() => void} draws it again from what was fetched */
export const redraw = () => void dispatchEvent(new Event("redraw"));

/** @type {(change: Record<string, string>) => void} changes the address at once, and the view when the typing pauses */
export function refilter(change) {
  const { view, database, query } = currentRoute();
  history.replaceState(history.state, "", address([view, database], { ...query, before: "", ...change }));
  dispatchEvent(new Event("refilter"));
}

// The browser would restore the position before the view is there.
history.scrollRestoration = "manual";

/** @type {Map<number|undefined, number>} how far each entry of the history was scrolled */
const positions = new Map();
/** @type {number|undefined} */
let entry;

/** @type {(leftAt: number) => number|undefined} returns the position of the entry that is now current, if it was seen before */
export function enterHistoryEntry(leftAt) {
  positions.set(entry, leftAt);
  if (history.state === null) history.replaceState(Math.random(), "");
  entry = history.state;
  return positions.get(entry);
}
