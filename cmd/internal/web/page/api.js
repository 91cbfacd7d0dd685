/** @typedef {Record<string, string|number|null|undefined>} Query */
/** @typedef {{reviver?: typeof keepDigits, timeout?: number}} Options */

export class Failure extends Error {
  /**
   * @param {string} message
   * @param {string} hint what to do
   * @param {{changed?: number, skipped?: number}} answer the rest of what the server said
   * @param {string} outcome what was done all the same
   */
  constructor(message, hint, answer = {}, outcome = "Failed") {
    super(message);
    this.hint = hint;
    this.answer = answer;
    this.outcome = outcome;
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

/** @type {(method: string, path: string, options?: Options) => Promise<any>} */
async function call(method, path, { reviver, timeout = 35_000 } = {}) {
  let response;
  let body;
  try {
    // fetch refuses a URL with a password in it, which the document's own may have.
    response = await fetch(new URL(`api/${path}`, location.origin + location.pathname), { method, signal: AbortSignal.timeout(timeout) });
    body = await response.text();
  } catch {
    throw new Failure("pgherald does not answer", "Check that it runs, and that you can reach it.");
  }
  if (!response.headers.get("Content-Type")?.includes("json"))
    throw new Failure(body.slice(0, 200) || response.statusText, "Reload the page.");
  const answer = JSON.parse(body, reviver);
  if (!response.ok) throw new Failure(answer.error, answer.hint ?? "", answer);
  return answer;
}

/** @type {(path: string, query?: Query, options?: Options) => Promise<any>} */
export const get = (path, query, options) => call("GET", withQuery(path, query), options);

/** @type {(path: string, query?: Query) => Promise<any>} */
export const post = (path, query) => call("POST", withQuery(path, query));
