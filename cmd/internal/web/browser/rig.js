// The browser that the tests share. A Go test in cmd/pgherald starts the servers, and passes their addresses.

import assert from "node:assert/strict";
import { after, afterEach, before } from "node:test";
import { chromium } from "playwright-core";

export const settings = JSON.parse(process.env.CONSOLE_TEST);
const { admin, database, executablePath, screenshots } = settings;
const [desktop, phone] = [
  { width: 1280, height: 800 },
  { width: 375, height: 740 },
];
let browser;
export let page;
const faults = [];

before(async () => {
  browser = await chromium.launch({
    executablePath,
    args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  page = await browser.newPage({ viewport: desktop });
  page.on("pageerror", (error) => faults.push(String(error)));
  page.on("console", (message) => message.text().startsWith("Failed to load resource") || faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).hostname === "127.0.0.1" || faults.push(`fetched ${request.url()}`));
});
afterEach(() => assert.deepEqual(faults.splice(0), []));
after(() => browser?.close());

export const open = (route, server = admin) => page.goto(`${server}#/${route.replace("DB", database)}`);
export const link = (name) => page.getByRole("link", { name }).first();
export const button = (name) => page.getByRole("button", { name, exact: true });
export const row = (text) => page.locator("main:not([aria-busy]) tbody tr", { hasText: text });
export const section = (name) => page.getByRole("region", { name });
export const rows = (count) =>
  page.waitForFunction((count) => document.querySelectorAll("main:not([aria-busy]) tbody tr").length === count, count);

export const refresh = () => page.evaluate(() => dispatchEvent(new Event("refresh")));

export async function sees(place, ...texts) {
  let found = typeof place === "string" ? page.locator(place) : place;
  for (const hasText of texts) found = found.filter({ hasText });
  await found.first().waitFor();
}

export async function confirm(opener, confirmation, outcome) {
  await button(opener).click();
  await page.getByRole("dialog").getByRole("button", { name: confirmation, exact: true }).click();
  await sees("#toast", outcome);
}

/** Checks that the view fits both widths, and takes its pictures. Returns the backgrounds of the two colour schemes. */
export async function fitsBothWidths(name) {
  const backgrounds = [];
  for (const [viewport, colorScheme] of [
    [phone, "dark"],
    [desktop, "light"],
  ]) {
    await page.setViewportSize(viewport);
    await page.emulateMedia({ colorScheme });
    const [widths, background] = await page.evaluate(() => [
      [document.documentElement, ...document.querySelectorAll(".rows")].map((element) => element.scrollWidth - element.clientWidth),
      getComputedStyle(document.body).backgroundColor,
    ]);
    if (screenshots) await page.screenshot({ path: `${screenshots}/${name}-${viewport.width}.png`, fullPage: name.includes("overview") });
    assert.equal(Math.max(...widths), 0, `${name} overflows at ${viewport.width}`);
    backgrounds.push(background);
  }
  return backgrounds;
}

/** Has the Go test do something to the servers: see stage in cmd/pgherald. */
export async function stage(verb, request = {}) {
  const response = await fetch(`${settings.stage}/${verb}`, { method: "POST", body: JSON.stringify(request) });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

/** Both return the first column of the last statement's rows, joined by commas. */
export const sql = (text) => stage("sql", { sql: text });
export const asClient = (client, text, parameters = "") => stage("sql", { client, sql: text, parameters });
