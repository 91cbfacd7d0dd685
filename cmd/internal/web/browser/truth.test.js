// What the console shows is true. The last tests stop the servers.

import assert from "node:assert/strict";
import { afterEach, test } from "node:test";
import {
  asClient,
  button,
  confirm,
  fitsBothWidths,
  link,
  open,
  page,
  refresh,
  row,
  rows,
  section,
  sees,
  settings,
  sql,
  stage,
} from "./rig.js";

const chart = (title) => page.locator(".chart", { has: page.getByRole("heading", { name: title }) });
const overview = () => page.evaluate(async () => (await fetch(`${location.origin}/api/overview`)).json());
const outcomeOf = (query) => query.then(() => "success", String);

afterEach(() => stage("hang-up"));

test("a flooded channel comes first, its lag is a concern before the loss, and the loss names client and channel", async () => {
  const quiet = Array.from({ length: 250 }, (_, i) => `LISTEN quiet_${i}`).join(";");
  await asClient("first", quiet);
  await asClient("second", quiet);
  await asClient("renamed", "LISTEN zz_flood; SET application_name = sluggard");
  await asClient("renamed", "BEGIN; SELECT 1");
  const flood = (n) => sql(`SELECT count(pg_notify('zz_flood', i || repeat('x', 7000))) FROM generate_series(1, ${n}) i`);
  await flood(850);
  await open("channels");
  await sees("tbody tr:first-child", "zz_flood", "MiB");
  await sees(".heading", "The first 200 of 251");
  await link("zz_flood").click();
  await sees(row("sluggard"), "5.7 MiB");
  await rows(1);
  await open("");
  await sees(".attention", "5.7 MiB behind, most of it on the channel zz_flood", "At 8.0 MiB");
  await flood(500);
  await refresh();
  await sees(".attention", "by sluggard on the channel zz_flood");
  await link("Show losses").click();
  await sees(row("sluggard"), "zz_flood", "max_client_lag");
  await fitsBothWidths("losses");
  assert.match(await stage("log"), /notifications lost.* channel=zz_flood listener=client name=sluggard/);
});

test("a full pool shows who holds it and who waits, and an admin cancels a query or closes a client", async () => {
  for (const name of ["holder-1", "holder-2"]) await asClient(name, "BEGIN; SELECT 1");
  const sleeper = outcomeOf(asClient("sleeper", "SELECT pg_sleep(600)"));
  await open("clients");
  await sees(row("sleeper"), "running", "backend");
  const waiter = outcomeOf(asClient("newcomer", "SELECT 1", "&timezone=Asia/Tokyo"));
  await sees(row("newcomer"), "waiting");
  await sees(".heading", "4 clients", "2 idle in transaction", "1 running", "1 waiting");
  await sees(row("holder-1"), "idle in transaction", /for \d+ s/);
  assert.equal(await row("holder-1").locator("[data-label=Queries]").innerText(), "1");
  await fitsBothWidths("full-pool");

  await confirm("Cancel the query of sleeper", "Cancel the query", "Sent a cancel request");
  assert.match(await sleeper, /57014/);
  assert.equal(await waiter, "success");
  const [id] = (await row("holder-2").locator("[data-label=Id]").innerText()).split("\n");
  await page.getByRole("searchbox").fill(id);
  await rows(1);
  await confirm("Close holder-2", "Close the client", "Closed holder-2");
  assert.notEqual(await outcomeOf(asClient("holder-2", "SELECT 1")), "success");
  assert.equal(await asClient("holder-1", "SELECT 1"), "1");
});

test("charts keep their level when a pool expires, and when old samples go", async () => {
  await sql("CREATE DATABASE brief");
  for (let i = 0; i < 20; i++) await asClient("visitor", "SELECT now()", "&dbname=brief");
  await open("");
  await sees(row("brief"));
  const before = await overview();
  await stage("hang-up");
  await asClient("janitor", "DROP DATABASE brief WITH (FORCE)");
  await row("brief").waitFor({ state: "detached" });
  assert.ok((await overview()).now.transactions > before.now.transactions);

  // A quarter of an hour at a steady rate, with the process frozen for a minute in the middle.
  const sample = (i) => ({ ...before.now, time: new Date(Date.now() + (i - 180) * 5000).toISOString(), transactions: 1e6 + 500 * i });
  const history = Array.from({ length: 180 }, (_, i) => sample(i)).filter((_, i) => i < 90 || i > 100);
  await page.route("**/api/overview", (route) => route.fulfill({ json: { ...before, history, now: sample(180) } }));
  await refresh();
  await sees(chart("Transactions"), "15 min ago");
  const line = await chart("Transactions").locator("path").getAttribute("d");
  await page.unrouteAll();
  assert.doesNotMatch(line, /,1\.000/);
  assert.equal(line.match(/M/g).length, 2);
});

test("limits are exact, a retried job shows its attempts left, and a name is found as it is shown", async () => {
  const id = await sql("SELECT pgherald.enqueue('exact', 'k', max_attempts => 3)");
  const failOnce = `SELECT pgherald.fail(id, attempt, 'no') FROM pgherald.claim('exact', 1, '1 hour'); SELECT pgherald.retry(${id})`;
  for (let i = 0; i < 4; i++) await sql(failOnce);
  await sql("SELECT pgherald.limit_queue('exact', rate => 100, per => '150 s')");
  await open("queues/DB");
  await sees(row("exact"), "100 per 150 s");
  await open(`jobs/DB/${id}`);
  await sees(".facts", "4 made, 2 left");

  await asClient("corp\\app", 'LISTEN "a\\b\tc"');
  for (const [view, name] of [
    ["clients", "corp\\\\app"],
    ["channels", "a\\\\b\\x09c"],
  ]) {
    await open(view);
    await sees(row(name));
    await page.getByRole("searchbox").fill(name);
    await rows(1);
  }
});

test("tenants, steps, an awaited signal and streams show", async () => {
  await sql(`SELECT pgherald.limit_tenants('shop', max_running => 1);
    SELECT pgherald.enqueue('shop', 'order', tenant => CASE WHEN i < 5 THEN 'acme' ELSE 'zenith' END) FROM generate_series(1, 6) i`);
  await sql("SELECT 1 FROM pgherald.claim('shop', 6, '1 hour')");
  await open("queues/DB");
  await row("shop").getByRole("link", { name: "by tenant" }).waitFor();
  await link("Tenants of shop").click();
  await sees(row("acme"), "1 at once", "its limit on running jobs");
  await fitsBothWidths("tenants");
  await link("zenith").click();
  await sees("main:not([aria-busy]) h1", "Jobs");
  await rows(2);

  await sql("SELECT pgherald.enqueue('flow', 'checkout', tenant => 'acme')");
  const id = await sql("SELECT id FROM pgherald.claim('flow', 1, '1 hour')");
  await sql(
    `SELECT pgherald.save_step(${id}, 1, 'charge', '{"receipt": 77}'); SELECT pgherald.await_signal(${id}, 1, 'approved:7', '3 days')`,
  );
  await open("queues/DB");
  await link("1 suspended").click();
  await link(`#${id}`).click();
  await sees(section("Waits for"), "The signal approved:7", "the job goes on in 3 days");
  await sees(section("Steps"), "charge", '"receipt": 77');
  await fitsBothWidths("steps");

  const stream = await fetch(settings.stream);
  await open("");
  await page.getByRole("table", { name: "Browser streams" }).getByRole("link", { name: "1" }).click();
  await sees(row("Browser stream"), "127.0.0.1");
  await fitsBothWidths("streams");
  await stream.body.cancel();
});

test("a job that sleeps says so, and offers no retry, after which it would sleep again", async () => {
  await sql("SELECT pgherald.enqueue('naps', 'k')");
  const id = await sql("SELECT id FROM pgherald.claim('naps', 1, '1 hour')");
  await sql(`SELECT pgherald.sleep(${id}, 1, 'cool-off', '3 days')`);
  await open(`jobs/DB/${id}`);
  await sees(section("Waits for"), "The end of its sleep cool-off, in 3 days");
  assert.equal(await button("Retry…").count(), 0);
});

test("a schedule shows its tenant", async () => {
  await sql("SELECT pgherald.schedule('invoices', '@yearly', 'billing', 'k', tenant => 'acme')");
  await open("schedules/DB");
  await sees(row("invoices"), "for acme");
});

test("a job is found by its id, and Back returns to the same place", async () => {
  const oldest = await sql("SELECT min(pgherald.enqueue('long', 'k')) FROM generate_series(1, 50)");
  await open("jobs/DB?queue=long");
  await rows(50);
  await link(`#${oldest} `).scrollIntoViewIfNeeded();
  const position = await page.evaluate(() => scrollY);
  assert.ok(position > 500);
  await link(`#${oldest} `).click();
  await sees("h1", `#${oldest}`);
  await page.goBack();
  await rows(50);
  assert.equal(await page.evaluate(() => scrollY), position);
  await page.getByLabel("Job id").fill(` #${oldest} `);
  await button("Open").click();
  await sees("h1", `#${oldest}`);
});

async function bannerIsInSight(...texts) {
  await page.evaluate(() => scrollTo(0, document.body.scrollHeight));
  await sees("#stale", ...texts);
  assert.ok((await page.evaluate(() => scrollY)) > 0);
  assert.equal((await page.locator("#stale").boundingBox()).y, 0);
}

test("a frozen pgherald shows in a banner that stays in sight, with the age of the numbers", async () => {
  await open("");
  await sees(chart("Backends"), "now");
  await stage("freeze");
  try {
    await bannerIsInSight("pgherald does not answer", /is \d+ s old/);
    await sees(chart("Backends"), "earlier");
    assert.doesNotMatch(await chart("Backends").innerText(), /now/);
    await fitsBothWidths("frozen");
  } finally {
    await stage("thaw");
  }
  await page.locator("#stale p").waitFor({ state: "detached" });
});

test("every view says that Postgres has stopped, and what is unknown shows as unknown", async () => {
  await asClient("patient", "SELECT 1");
  await stage("stop-postgres");
  await open("");
  await sees(".attention", "Postgres cannot be reached");
  const query = outcomeOf(asClient("patient", "SELECT now()"));
  await sees(".attention", "1 client waits", "They wait for Postgres to come back");
  assert.doesNotMatch(await page.locator("main").innerText(), /pool_size/);
  await link("Show clients").click();
  await confirm("Close patient", "Close the client", "Closed patient");
  assert.match(await query, /57P01/);
  for (const view of ["queues/DB", "jobs/DB", "schedules/DB", "set-aside/DB", "clients", "channels"]) {
    await open(view);
    await sees("#stale", "Postgres cannot be reached");
    await sees("main:not([aria-busy]) .notice", "Postgres");
  }
  await open("");
  await sees(".figures div", "Jobs ready", "unknown");
  await sees(".figures div", "NOTIFY queue", "unknown");
  await sees(chart("Jobs"), "ready unknown");
  assert.doesNotMatch(await chart("Jobs").locator("path").first().getAttribute("d"), /[ML]1\.0000,/);
  await fitsBothWidths("overview-without-postgres");
});

test("a pgherald that has stopped shows in the banner too", async () => {
  await stage("kill");
  await bannerIsInSight("pgherald does not answer", /is \d+ s old/);
});
