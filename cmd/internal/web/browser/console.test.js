// Run by TestTheWebConsoleInChromium in cmd/pgherald, which starts the servers and fills the database.

import assert from "node:assert/strict";
import { test } from "node:test";
import { button, confirm, fitsBothWidths, link, open, page, refresh, row, rows, section, sees, settings } from "./rig.js";

const { readOnly, markup, ids } = settings;

test("each view has an address, shows users' text as text, and fits both widths in both schemes", async () => {
  const views = {
    overview: ["", "60 jobs have failed in the queue mail"],
    queues: ["queues/DB", "2 at once"],
    jobs: ["jobs/DB", markup],
    job: [`jobs/DB/${ids.failed}`, markup],
    waiting: [`jobs/DB/${ids.waiting}`, "must complete first"],
    schedules: ["schedules/DB", markup],
    aside: ["set-aside/DB", markup],
    clients: ["clients", markup],
    channels: ["channels", markup],
    listeners: [`channels/listeners?channel=${encodeURIComponent(markup)}`, "Postgres client"],
  };
  for (const [name, [route, text]] of Object.entries(views)) {
    await open(route);
    await sees("main:not([aria-busy])", text);
    assert.equal(await page.locator("main img").count(), 0);
    assert.equal(new Set(await fitsBothWidths(name)).size, 2);
  }
});

test("the overview opens with history, and leads to what needs attention", async () => {
  await open("");
  await page.reload();
  await sees(".attention", "1 client is pinned", "has set 1 row aside");
  assert.match(await page.locator("svg").nth(1).locator("path").first().getAttribute("d"), /^M.*L/);
  await page.locator("svg").first().hover();
  await page.locator("line.pointer").first().waitFor({ state: "attached" });
  await link("Show pinned clients").click();
  await sees(row("migrator"), "advisory lock");
  assert.equal(await row("migrator").locator("[data-label=Queries]").innerText(), "1");
  await rows(1);
  await page.goBack();
  await link("Show failed jobs").click();
  await sees(".tabs [aria-current]", "failed", "60");
});

test("jobs are filtered and paged, and a refresh spares what is being typed", async () => {
  await open("jobs/DB?queue=mail&status=failed");
  await rows(50);
  await link("Older").click();
  await rows(10);
  await page.reload();
  await rows(10);
  await link("Newest").click();
  await rows(50);
  await page.getByLabel("Kind").fill("rece");
  await Promise.all([page.waitForResponse(/\/queues$/), refresh()]);
  await page.keyboard.type("ipt\n");
  await rows(20);
  await page.getByLabel("Key").fill("nobody");
  await sees("main", "No job matches");
  await link("Show all jobs").click();
  await rows(50);
  assert.equal(await page.getByLabel("Kind").inputValue(), "");
});

test("a job shows its arguments, errors, progress, result and what it waits for", async () => {
  await open(`jobs/DB/${ids.failed}`);
  await sees(section("Arguments"), "9007199254740993");
  await sees(section("Attempts"), "Attempt 1", "mailbox is full");
  await open(`jobs/DB/${ids.completed}`);
  await sees(section("Result"), '"pages": 12');
  await open(`jobs/DB/${ids.waiting}`);
  await sees(section("Waits for"), "must complete first", "ahead of it in its key");
  await section("Waits for").getByRole("link").first().click();
  await sees(section("Progress"), '"percent": 40');
  await sees(".facts", "in progress", "worker-1");
});

test("one job is retried, cancelled and deleted, by keyboard alone", async () => {
  await open(`jobs/DB/${ids.failed}`);
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await button("Retry…").waitFor();
  await press("Tab", "Enter");
  await sees("dialog", `Retry job ${ids.failed}?`);
  await press("Escape");
  await page.locator("dialog").waitFor({ state: "detached" });
  await press("Enter", "Tab", "Enter");
  await sees(".facts", "pending");
  await page.locator("main").focus();
  await press("Tab", "Enter", "Tab", "Enter");
  await sees(".facts", "cancelled");
  await page.locator("main").focus();
  await press("Tab", "Tab", "Enter", "Tab", "Enter");
  await sees("#toast", `Deleted job ${ids.failed}`);
  await sees("h1", "Jobs");
  await open(`jobs/DB/${ids.failed}`);
  await sees("main", "does not exist", "deleted, or pruned");
});

test("all that match are retried, cancelled and deleted, after a confirmation with the count", async () => {
  await open("jobs/DB?queue=mail&status=failed&kind=receipt");
  await rows(20);
  await button("Delete all…").click();
  await button("Back").click();
  await confirm("Retry all…", "Retry 20 jobs", "Retried 20 jobs");
  await page.locator(".tabs").getByRole("link", { name: "pending" }).click();
  await confirm("Cancel all…", "Cancel 20 jobs", "Cancelled 20 jobs");
  await open("jobs/DB?queue=reports");
  await confirm("Delete all…", "Delete 2 jobs", "Deleted 2 jobs.");
  await rows(1);
});

test("a queue is paused, resumed and limited", async () => {
  await open("queues");
  await button("Pause mail").click();
  await sees(row("mail"), "paused");
  await button("Resume mail").click();
  await button("Pause mail").waitFor();
  await button("Limits of mail").click();
  await page.getByLabel("Most starts").fill("100");
  await page.getByLabel("The period").fill("60");
  await page.keyboard.press("Enter");
  await sees(row("mail"), "100 per 60 s");
  await button("Limits of mail").click();
  await page.getByLabel("The period").fill("999999999");
  await button("Save").click();
  await sees("#toast", "Failed", "per must be");
});

test("clients and channels are searched, and a row set aside opens", async () => {
  await open("clients");
  await page.getByRole("searchbox").fill("MIGRA");
  await page.keyboard.press("Enter");
  await rows(1);
  await open("channels?search=ticks");
  await sees("[data-label='Per second']", /[1-9]/);
  await open("channels?search=absent");
  await sees("main", "No channel matches");
  await open("set-aside/DB");
  await page.locator("summary").click();
  await sees(page.locator("pre"), "aggregate_id");
});

test("loading and failed states say what to do, and the page recovers", async () => {
  let release;
  const held = new Promise((resolve) => {
    release = resolve;
  });
  await page.route("**/api/clients", (route) => held.then(() => route.abort()));
  await open("clients");
  await sees("main", "Loading");
  release();
  await sees("main", "pgherald does not answer", "Check that it runs");
  await page.unrouteAll();
  await button("Try again").click();
  await sees(row("migrator"));
  await page.route("**/api/clients", (route) => route.abort());
  await refresh();
  await sees("#stale", "does not answer", "s old");
  await sees(row("migrator"));
  await page.unrouteAll();
  await open("jobs/absent");
  await sees("main", "does not exist");
  await open("nowhere");
  await sees("main", "no such view");
});

test("without http_admin there are counts, but no contents and no buttons", async () => {
  await open("queues/DB", readOnly);
  await sees(row("mail"));
  assert.equal(await page.getByRole("button").count(), 0);
  await link("mail").click();
  await sees("main", "switched off", "http_admin");
  await link("Channels").click();
  await sees("main", "Nobody listens");
});
