// Each cluster has a console of its own. In the second, the queue is paused.

import assert from "node:assert/strict";
import { test } from "node:test";
import { button, fitsBothWidths, link, open, page, sees } from "./rig.js";

test("links lead from one cluster to the other, and back", async () => {
  await open("queues/DB");
  for (const [cluster, action] of [
    ["second", "Resume mail"],
    ["default", "Pause mail"],
  ]) {
    await link(cluster).click();
    await page.waitForURL(`**/clusters/${cluster}/`);
    await sees("#clusters [aria-current]", cluster);
    await link("Queues").click();
    await button(action).waitFor();
    await fitsBothWidths(`cluster-${cluster}`);
  }
});

test("a dialog names its cluster, and a cluster's page leads to the metrics", async () => {
  await link("second").click();
  await page.waitForURL("**/clusters/second/");
  await sees("#clusters [aria-current]", "second");
  const metrics = await page.request.get(await link("Metrics").evaluate((link) => link.href));
  assert.equal(metrics.status(), 200);
  await link("Queues").click();
  await button("Limits of mail").click();
  await sees("dialog", "On the cluster second");
});
