// The links to the consoles of a server's clusters.

import { byId, h, patch } from "./dom.js";

/** @typedef {{name: string, up: boolean, shown: boolean}} Cluster */

/** The path of the server's own routes, which no cluster has a copy of. */
export const root = location.pathname.replace(/(clusters\/[^/]+\/)?$/, "");

/** @type {(clusters: Cluster[]) => void} */
export function drawClusters(clusters) {
  byId("clusters").hidden = clusters.length === 0;
  patch(
    byId("clusters"),
    clusters.map(({ name, up, shown }) =>
      h("a", { href: `${root}clusters/${name}/`, "aria-current": shown && "true" }, up ? name : `${name} (down)`),
    ),
  );
}
