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
