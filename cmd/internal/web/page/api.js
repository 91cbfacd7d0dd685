/** @typedef {Record<string, string|number|null|undefined>} Query */

export class Failure extends Error {
  /** @param {string} message @param {string} hint what to do */
  constructor(message, hint) {
    super(message);
    this.hint = hint;
  }
}

/** @type {(error: unknown) => Failure} */
export const asFailure = (error) => (error instanceof Failure ? error : new Failure(String(error), "Reload the page."));

/** @type {(path: string, query?: Query) => string} leaves out what is empty */
export function withQuery(path, query = {}) {
  const given = Object.entries(query).flatMap(([name, value]) => (value === "" || value == null ? [] : [[name, String(value)]]));
  return given.length > 0 ? `${path}?${new URLSearchParams(given)}` : path;
}

/** @type {(database: string, ...path: (string|number)[]) => string} */
export const inDatabase = (database, ...path) => ["databases", database, ...path].map(encodeURIComponent).join("/");

/**
 * keepDigits spares a number in a job's JSON the rounding of JavaScript, where the browser can.
 * @type {(key: string, value: unknown, context?: {source?: string}) => unknown}
 */
export function keepDigits(_, value, context) {
  const raw = Reflect.get(JSON, "rawJSON");
  return typeof value === "number" && raw && context?.source && context.source !== String(value) ? raw(context.source) : value;
}

/** @type {(method: string, path: string, reviver?: typeof keepDigits) => Promise<any>} */
async function call(method, path, reviver) {
  let response;
  let body;
  try {
    // fetch refuses a URL with a password in it, which the document's own may have.
    response = await fetch(new URL(`api/${path}`, location.origin + location.pathname), { method, signal: AbortSignal.timeout(35_000) });
    body = await response.text();
  } catch {
    throw new Failure("pgherald does not answer", "Check that it runs, and that you can reach it.");
  }
  if (!response.headers.get("Content-Type")?.includes("json"))
    throw new Failure(body.slice(0, 200) || response.statusText, "Reload the page.");
  const answer = JSON.parse(body, reviver);
  if (!response.ok) throw new Failure(answer.error, answer.hint ?? "");
  return answer;
}

/** @type {(path: string, query?: Query, reviver?: typeof keepDigits) => Promise<any>} */
export const get = (path, query, reviver) => call("GET", withQuery(path, query), reviver);

/** @type {(path: string, query?: Query) => Promise<any>} */
export const post = (path, query) => call("POST", withQuery(path, query));
