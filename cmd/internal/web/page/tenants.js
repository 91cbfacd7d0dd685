import { get, inDatabase } from "./api.js";
import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { code, heading, link, notice, table } from "./parts.js";
import { limitsOf } from "./queues.js";
import { address } from "./route.js";

/**
 * @typedef {import("./queues.js").Limits & {tenant: string, pending: number, in_progress: number,
 *   held_by: "max_running"|"rate"|null}} Tenant
 */

const limit = 200;
const holds = { max_running: "its limit on running jobs", rate: "its rate" };

/** @type {import("./route.js").View} */
export async function tenantsView({ database, id: queue }) {
  /** @type {{tenants: Tenant[]}} */
  const { tenants } = await get(inDatabase(database, "queues", queue, "tenants"), { limit });
  const extent = tenants.length < limit ? `${counted(tenants.length, "tenant")} with` : `The ${limit} tenants with the most`;
  /** @type {(tenant: string, text: string, status?: string) => HTMLElement} */
  const jobs = (tenant, text, status) => link(address(["jobs", database], { queue, tenant, status }), text);
  return () => [
    heading(`Tenants of ${queue}`, h("span", { class: "faint" }, `${extent} unfinished jobs`)),
    tenants.length === 0
      ? notice("No tenant has an unfinished job", "Give a job a tenant with ", code("tenant => 'acme'"), " in enqueue.")
      : table("Tenants", tenants, ({ tenant }) => tenant, [
          ["Tenant", ({ tenant }) => jobs(tenant, tenant), "title"],
          ["Pending", ({ tenant, pending }) => jobs(tenant, count(pending), "pending"), "number"],
          ["In progress", ({ tenant, in_progress }) => jobs(tenant, count(in_progress), "in_progress"), "number"],
          ["Limits", limitsOf],
          ["Held back by", ({ held_by }) => held_by && holds[held_by]],
        ]),
  ];
}
