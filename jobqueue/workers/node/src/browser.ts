// A client of pgherald's stream for browsers. It imports nothing, so a page can load this one file.

/** The first event. Whatever commits from now on will come, so this is the time to load your state. */
export interface Ready {
  type: "ready";
  cursor: string;
}

export interface Message {
  type: "message";
  /** Resumes all the stream's channels after this message. */
  cursor: string;
  channel: string;
  position: number;
  payload: string;
}

/** Messages of the channel are missing, and it goes on from its end. Load its state again. */
export interface Reset {
  type: "reset";
  cursor: string;
  channel: string;
  reason: "pruned" | "rewound" | "unknown";
}

export type StreamEvent = Ready | Message | Reset;

export interface StreamOptions {
  /** Such as https://live.example.com/events. Of several, the next is tried when one fails. */
  url: string | string[];
  channels: string[];
  /** Called at the start, and whenever the server refuses the last token. To be called again later, it throws. */
  token: () => string | Promise<string>;
  /** A cursor from an earlier event, or from pgherald.cursor in SQL. By default only new messages come. */
  after?: string;
  signal?: AbortSignal;
  /** Told when the stream begins to flow, and why it has stopped. */
  onState?: (state: "live" | "reconnecting", cause?: unknown) => void;
}

/** The server has refused the stream, and says why. */
export class RefusedError extends Error {
  override name = "RefusedError";
  readonly status: number;

  constructor(status: number, reason: string) {
    super(`${status}: ${reason}`);
    this.status = status;
  }
}

// The server sends something every 15 seconds.
const SILENCE_MS = 40_000;
const FIRST_DELAY_MS = 500;
const LONGEST_DELAY_MS = 5000;
// The first refusal may be for a token that has expired, and the second for one that expired while the page slept.
const TOKEN_REFUSALS = 3;

/**
 * Yields each message once and in order, through outages, sleeps and expired tokens, until the loop is left or the
 * signal is aborted. It throws RefusedError for what no retry cures, such as a channel that the token does not allow.
 */
export async function* subscribe(options: StreamOptions): AsyncGenerator<StreamEvent, void> {
  const { signal = new AbortController().signal, onState } = options;
  const query = new URLSearchParams(options.channels.map((name) => ["channel", name]));
  const urls = [options.url].flat().map((url) => `${url}${url.includes("?") ? "&" : "?"}${query}`);
  if (urls.length === 0) throw new RangeError("url must have at least one address");
  if (typeof options.token !== "function")
    throw new TypeError("token must be a function that returns one, since tokens expire");
  // These throw for a malformed address or cursor, which fetch would report as it does a lost network.
  for (const url of urls) new Request(url, { headers: { "Last-Event-ID": options.after ?? "" } });
  let cursor = options.after;
  let token: string | undefined;
  let started = false;
  let server = 0;
  let failures = 0;
  let refusals = 0;

  async function currentToken(attempt: Attempt): Promise<string> {
    token ??= checkToken(await attempt.unlessAborted(options.token()));
    return token;
  }

  while (!signal.aborted) {
    const attempt = new Attempt(signal);
    try {
      for await (const event of attempt.events(urls[server] as string, currentToken(attempt), cursor)) {
        if (signal.aborted) return;
        cursor = event.cursor;
        if (event.type === "ready") {
          failures = 0;
          refusals = 0;
          onState?.("live");
        }
        if (event.type !== "ready" || !started) yield event;
        started = true;
      }
    } finally {
      attempt.end();
    }
    if (signal.aborted) return;

    const { cause } = attempt;
    const status = cause instanceof RefusedError ? cause.status : 0;
    if (status === 401 || status === 403) {
      token = undefined;
      refusals += 1;
      if (refusals === TOKEN_REFUSALS) throw cause;
      if (refusals === 1) continue;
    } else if (status >= 400 && status < 500 && status !== 408 && status !== 429) {
      throw cause;
    } else if (failures > 0) {
      server = (server + 1) % urls.length;
    }
    onState?.("reconnecting", cause);
    await pause(Math.random() * Math.min(FIRST_DELAY_MS * 2 ** failures, LONGEST_DELAY_MS), signal);
    failures += 1;
  }
}

/** Refuses, as the server would, what might not even fit in a header, such as an error page. */
function checkToken(given: unknown): string {
  const token = typeof given === "string" ? given.trim() : "";
  if (!/^[\w.=-]+$/.test(token)) throw new RefusedError(401, "what the token function returned is not a JWT");
  return token;
}

/** One request, which is aborted after too long a silence. The wall clock decides, since timers stand still in a sleep. */
class Attempt {
  /** Why the events have ended. */
  cause: unknown = new Error("the stream has ended");
  readonly #abort = new AbortController();
  readonly #watchdog: ReturnType<typeof setInterval>;
  #heardAt = Date.now();

  constructor(outer: AbortSignal) {
    outer.addEventListener("abort", () => this.end(), { signal: this.#abort.signal });
    this.#watchdog = setInterval(() => {
      if (Date.now() - this.#heardAt > SILENCE_MS) this.end(new Error("the server is silent"));
    }, 1000);
  }

  end(cause?: Error): void {
    clearInterval(this.#watchdog);
    this.#abort.abort(cause);
  }

  unlessAborted<T>(value: T | Promise<T>): Promise<T> {
    const { signal } = this.#abort;
    return new Promise((resolve, reject) => {
      signal.addEventListener("abort", () => reject(signal.reason));
      Promise.resolve(value).then(resolve, reject);
      signal.throwIfAborted();
    });
  }

  /** Keeps its own failure as the cause, so that only the caller's errors leave the caller's loop. */
  async *events(url: string, token: Promise<string>, cursor: string | undefined): AsyncGenerator<StreamEvent, void> {
    try {
      yield* this.#read(url, await token, cursor);
    } catch (error) {
      this.cause = error;
    }
  }

  async *#read(url: string, token: string, cursor: string | undefined): AsyncGenerator<StreamEvent, void> {
    const headers: Record<string, string> = { Accept: "text/event-stream", Authorization: `Bearer ${token}` };
    if (cursor) headers["Last-Event-ID"] = cursor;
    // Without no-store, a browser makes a second tab wait for the first one's response.
    const response = await fetch(url, { headers, cache: "no-store", signal: this.#abort.signal });
    if (!response.ok || !response.body) throw new RefusedError(response.status, (await response.text()).trim());
    // A captive portal answers so, and passes by itself.
    const type = response.headers.get("Content-Type");
    if (!type?.startsWith("text/event-stream"))
      throw new Error(`the answer is ${type}, not an event stream: check the url`);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      this.#heardAt = Date.now();
      unfinished += chunk.value;
      if (!chunk.value.includes("\n")) continue;
      const blocks = unfinished.split("\n\n");
      unfinished = blocks.pop() ?? "";
      for (const block of blocks) {
        const event = parse(block);
        if (event) yield event;
      }
    }
  }
}

/** Skips comments, and the kinds of event that a later server may add. */
function parse(block: string): StreamEvent | undefined {
  const fields = new Map<string, string>();
  for (const line of block.split("\n")) {
    const colon = line.indexOf(": ");
    fields.set(line.slice(0, colon), line.slice(colon + 2));
  }
  const type = fields.get("event");
  if (type !== "ready" && type !== "message" && type !== "reset") return undefined;
  return { ...JSON.parse(fields.get("data") ?? ""), type, cursor: fields.get("id") };
}

/** Ends early when the signal is aborted or the network is back. */
function pause(ms: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const done = new AbortController();
    const timer = setTimeout(finish, ms);
    function finish(): void {
      clearTimeout(timer);
      done.abort();
      resolve();
    }
    signal.addEventListener("abort", finish, { signal: done.signal });
    globalThis.addEventListener?.("online", finish, { signal: done.signal });
  });
}
