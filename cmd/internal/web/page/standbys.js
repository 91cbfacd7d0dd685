// The part of the overview for a cluster in which some database reads from standbys.

import { h } from "./dom.js";
import { count, duration, orUnknown, sentence } from "./format.js";
import { table } from "./parts.js";

/**
 * @typedef {{address: string, role: string, lag_seconds: number|null, passed_over: string}} Host
 * @typedef {{database: string, standby: number, primary: number, fallback_share: number}} Reads
 * @typedef {{hosts: Host[], reads: Reads[]}} Standbys
 */

/** @type {(standbys: Standbys) => import("./dom.js").Child[]} */
export const standbyTables = ({ hosts, reads }) => [
  h("h2", { class: "section" }, "Hosts"),
  table("Hosts", hosts, (host) => host.address, [
    ["Host", (host) => host.address, "title"],
    ["Role", (host) => host.role],
    ["Passed over", (host) => sentence(host.passed_over), "wide"],
    ["Lag", (host) => orUnknown(host.lag_seconds, duration), "number"],
  ]),
  reads.length > 0 && h("h2", { class: "section" }, "Reads"),
  reads.length > 0 &&
    table("Reads", reads, (row) => row.database, [
      ["Database", (row) => row.database, "title"],
      ["On standbys", (row) => count(row.standby), "number"],
      ["On the primary", (row) => count(row.primary), "number"],
      ["Fell back", (row) => `${count(row.fallback_share * 100)}%`, "number"],
    ]),
];
