import { get, inDatabase, keepDigits } from "./api.js";
import { h } from "./dom.js";
import { absolute } from "./format.js";
import { code, field, filterForm, heading, link, notice, pager, table, when } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {{name: string, cron: string, time_zone: string, queue: string, kind: string, args: unknown, next_at: string,
 *   tenant: string|null, error: string|null}} Schedule
 * @typedef {{id: number, relay: string, set_aside_at: string, event_id: string|null, reason: string, data: string, truncated: boolean}} Aside
 */

/** @type {import("./route.js").View} */
export async function schedulesView({ database }) {
  /** @type {{schedules: Schedule[]}} */
  const { schedules } = await get(inDatabase(database, "schedules"), {}, { reviver: keepDigits });
  return () => [
    heading("Schedules"),
    schedules.length === 0
      ? notice("No schedules yet", "Add one with ", code("SELECT pgherald.schedule('nightly', '0 3 * * *', 'reports', 'rebuild');"))
      : table("Schedules", schedules, ({ name }) => name, [
          ["Name", ({ name }) => name, "title"],
          ["Cron", ({ cron, time_zone }) => [code(cron), h("div", { class: "faint" }, time_zone)]],
          ["Next", ({ next_at }) => (Date.parse(next_at) ? [when(next_at), h("div", { class: "faint" }, absolute(next_at))] : "never")],
          ["Queue", ({ queue, tenant }) => [queue, tenant && h("div", { class: "faint" }, `for ${tenant}`)]],
          ["Kind", ({ queue, kind }) => link(address(["jobs", database], { queue, kind }), kind)],
          [
            "Arguments",
            ({ args, error }) => [h("div", { class: "clip mono" }, JSON.stringify(args)), error && h("div", { class: "bad" }, error)],
            "wide",
          ],
        ]),
  ];
}

/** @type {import("./route.js").View} */
export async function setAsideView(route) {
  const { relay, before } = route.query;
  /** @type {{rows: Aside[], next_before: number|null}} */
  const { rows, next_before } = await get(inDatabase(route.database, "set-aside"), { relay, before });
  return () => [
    heading(
      "Rows set aside",
      h("span", { class: "faint" }, "To send one, insert it again, corrected, and delete it from pgherald.relay_set_aside."),
    ),
    filterForm(field("Relay", "relay", relay)),
    rows.length === 0
      ? notice(
          "No row is set aside",
          relay ? "Clear the filter to see those of other relays." : "A row that a relay cannot send is kept here, with the reason.",
        )
      : table("Rows set aside", rows, ({ id }) => id, [
          ["Row", ({ id, relay }) => [h("span", { class: "faint" }, `#${id} `), relay], "title"],
          ["Event", ({ event_id }) => event_id, "short"],
          [
            "Reason and row",
            ({ reason, data, truncated }) => h("details", {}, h("summary", {}, reason), h("pre", { tabindex: 0 }, data, truncated && "…")),
            "wide",
          ],
          ["When", ({ set_aside_at }) => when(set_aside_at), "number"],
        ]),
    pager(route, next_before),
  ];
}
