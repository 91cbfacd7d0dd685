// JSON in which no number changes on its way. jsonb keeps every digit, and a JavaScript number keeps 15 to 17.
import { randomUUID } from "node:crypto";

// Up to 15 digits always survive, and jsonb writes no exponents.
const MAY_BE_ROUNDED = /[\d.]{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?/g;
// From here on JavaScript writes a number with an exponent, so nobody takes it for an exact integer.
const FIRST_EXPONENTIAL = 1e21;

/** Parses the text of a jsonb value. An integer beyond 2^53 becomes a bigint, and a decimal that would be rounded throws. */
export function parseJSON(text: string): unknown {
  if (!MAY_BE_ROUNDED.test(text)) return JSON.parse(text);
  const tag = randomUUID();
  const tagged = text.replace(STRING_OR_NUMBER, (token) => {
    if (token.startsWith('"') || fitsNumber(token)) return token;
    const integer = /^(-?\d+)(\.0+)?$/.exec(token)?.[1];
    if (integer) return `"${tag}${integer}"`;
    throw new RangeError(`JavaScript would round the number ${token.slice(0, 80)}: send it as a string, or round it`);
  });
  return JSON.parse(tagged, (_, value) =>
    typeof value === "string" && value.startsWith(tag) ? BigInt(value.slice(tag.length)) : value,
  );
}

/** Like JSON.stringify, and writes a bigint as a number. Null and undefined give null, for SQL's NULL. */
export function toJSON(value: unknown): string | null {
  let tag: string | undefined;
  const text: string | undefined = JSON.stringify(
    value ?? undefined,
    function (this: Record<string, unknown>, key, item) {
      const original = this[key]; // the application may have given BigInt a toJSON
      if (typeof original !== "bigint") return item;
      tag ??= randomUUID();
      return `${tag}${original}`;
    },
  );
  if (text === undefined) return null;
  return tag ? text.replace(new RegExp(`"${tag}(-?\\d+)"`, "g"), "$1") : text;
}

function fitsNumber(literal: string): boolean {
  const number = Number(literal);
  const size = Math.abs(number);
  if (size > Number.MAX_SAFE_INTEGER && size < FIRST_EXPONENTIAL) return false;
  return Number.isFinite(number) && significantDigits(String(number)) === significantDigits(literal);
}

function significantDigits(literal: string): string {
  const digits = literal.replace(/[eE].*|[-.]/g, "");
  return /[1-9](?:\d*[1-9])?/.exec(digits)?.[0] ?? "";
}
