package pgbouncer

import (
	"fmt"
	"regexp"
	"slices"
)

// cluster is a server that the file names. The first is the default cluster, which the top-level keys describe.
type cluster struct {
	name      string // empty for the default cluster
	into      *table
	databases []*database

	authUser  shared
	authQuery setting
}

// groupDatabases makes the server of the fallback the default cluster, since that one gets the names that have no table.
func (c *conversion) groupDatabases() {
	first := c.databases[max(0, slices.IndexFunc(c.databases, (*database).isFallback))]
	c.clusters = []*cluster{{into: &c.top}}
	byServer := map[string]*cluster{first.server(): c.clusters[0]}
	for _, d := range c.databases {
		if byServer[d.server()] == nil {
			name := c.newClusterName(d.key)
			byServer[d.server()] = &cluster{name: name, into: c.table("clusters", name)}
			c.clusters = append(c.clusters, byServer[d.server()])
		}
		d.cluster = byServer[d.server()]
		d.cluster.databases = append(d.cluster.databases, d)
	}
	if len(c.clusters) > 1 {
		c.note(setting{key: "[clusters]"}, remark{"each server became a cluster of its own, which has max_clients to itself. " +
			"If one is a standby of another, " +
			`name both in one upstream and give its databases target = "standby": see docs/replicas.md`, true})
	}
}

var unfitForName = regexp.MustCompile(`[^\w-]+`)

// newClusterName names a cluster after a database, as far as the rules for a cluster's name allow.
func (c *conversion) newClusterName(database string) string {
	const longestStem = 50
	stem := unfitForName.ReplaceAllString(database, "_")
	stem = stem[:min(len(stem), longestStem)]
	isTaken := func(name string) bool {
		return name == "default" || slices.ContainsFunc(c.clusters, func(other *cluster) bool { return other.name == name })
	}
	name := stem
	for number := 2; isTaken(name); number++ {
		name = fmt.Sprintf("%s_%d", stem, number)
	}
	return name
}

// convertClusters gives each the global settings, which in PgBouncer hold for every server.
func (c *conversion) convertClusters() {
	global := c.global
	for _, cl := range c.clusters {
		c.global = slices.Clone(global)
		c.convertUpstream(cl)
		if users := c.global.value("auth_file"); users != "" && cl.name != "" {
			cl.into.set("auth_file", users)
		}
	}
}

// clusterOf returns the cluster on which PgBouncer finds a database, or nil.
func (c *conversion) clusterOf(name string) *cluster {
	for _, key := range []string{name, fallback} {
		if i := slices.IndexFunc(c.databases, func(d *database) bool { return d.key == key }); i >= 0 {
			return c.databases[i].cluster
		}
	}
	return nil
}
