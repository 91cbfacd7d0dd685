// Each cluster has a console of its own. In the second, the queue is paused.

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
