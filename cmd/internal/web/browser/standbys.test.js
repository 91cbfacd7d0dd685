// The standby's replay is paused, and reads have run on both servers.

import { test } from "node:test";
import { fitsBothWidths, open, page, sees, settings } from "./rig.js";

test("the overview has each host, and the reads that fell back", async () => {
  const rowsOf = (name) => page.getByRole("table", { name }).locator("tbody tr");
  await open("");
  await sees(".attention li", `The standby ${settings.standby} is`, "behind");
  await sees(rowsOf("Hosts"), settings.primary, "primary", "0 s");
  await sees(rowsOf("Hosts"), settings.standby, "standby", "It lags");
  await sees(rowsOf("Hosts"), settings.away, "unknown");
  await sees(rowsOf("Reads"), "postgres", /[1-9][\d.]*%/);
  await fitsBothWidths("standbys-overview");
});
