package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

// defaultCluster is the one that the top-level keys describe.
const defaultCluster = "default"

// A cluster's name also goes into URLs and gRPC headers.
var validClusterName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)

// clusterSettings is a table [clusters.NAME]. It inherits nothing from the top-level keys of
// the same names, since those hold the passwords of another Postgres, and the trust in it.
type clusterSettings struct {
	Upstream                string   `toml:"upstream" reload:"" secret:""`
	UpstreamPasswordCommand string   `toml:"upstream_password_command" reload:"" secret:""`
	MaxServerConnections    int      `toml:"max_server_connections" reload:"" min:"0"`
	AuthFile                string   `toml:"auth_file" reload:""`
	AuthQuery               string   `toml:"auth_query" reload:""`
	JobDatabases            []string `toml:"job_databases"`
}

// relaySection is a table [[relay]].
type relaySection struct {
	outbox.Config
	Cluster string `toml:"cluster"`
}

func (r relaySection) clusterName() string { return cmp.Or(r.Cluster, defaultCluster) }

// clusterTables has settings by the name of their cluster.
type clusterTables map[string]clusterSettings

// withDefault checks the file's tables, and returns them together with the default cluster.
func (t clusterTables) withDefault(topLevel clusterSettings) (clusterTables, error) {
	all := clusterTables{defaultCluster: topLevel}
	for _, name := range slices.Sorted(maps.Keys(t)) {
		switch {
		case name == defaultCluster:
			return nil, fmt.Errorf("[clusters.%s]: that is the cluster of the top-level upstream; choose another name", name)
		case !validClusterName.MatchString(name):
			return nil, fmt.Errorf("[clusters.%q]: a cluster's name has 1 to 63 of A-Z, a-z, 0-9, _ and -", name)
		case strings.TrimSpace(t[name].Upstream) == "":
			return nil, fmt.Errorf("[clusters.%s] needs upstream", name)
		}
		all[name] = t[name]
	}
	return all, nil
}

// names puts the default cluster first.
func (t clusterTables) names() []string {
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(t)), func(name string) bool { return name == defaultCluster })
	return append([]string{defaultCluster}, others...)
}

// checkName checks a key cluster, which may be absent.
func (t clusterTables) checkName(name string) error {
	if name == "" || slices.Contains(t.names(), name) {
		return nil
	}
	return fmt.Errorf("there is no cluster %q: add [clusters.%[1]s], or name one of these: %s", name, strings.Join(t.names(), ", "))
}

// inCluster says which table an error is about.
func inCluster(name string, err error) error {
	if err == nil || name == defaultCluster {
		return err
	}
	return fmt.Errorf("[clusters.%s]: %w", name, err)
}

// newUpstream does not connect.
func (c clusterSettings) newUpstream() (*upstream.Server, jobtrust.Policy, error) {
	postgres, err := upstream.New(c.Upstream)
	if err != nil {
		return nil, jobtrust.Policy{}, err
	}
	postgres.SetPasswordCommand(c.UpstreamPasswordCommand)
	return postgres, jobtrust.Policy{Connect: postgres.ServiceConfig, Named: c.JobDatabases}, nil
}

// trustPolicies is how the commands that have relays and no server reach each cluster.
func (t clusterTables) trustPolicies(topLevel clusterSettings, relays []relaySection) (map[string]jobtrust.Policy, error) {
	all, err := t.withDefault(topLevel)
	if err != nil {
		return nil, err
	}
	for i, section := range relays {
		if err := t.checkName(section.Cluster); err != nil {
			return nil, fmt.Errorf("[[relay]] number %d: %w", i+1, err)
		}
	}
	policies := map[string]jobtrust.Policy{}
	for name, own := range all {
		if _, policies[name], err = own.newUpstream(); err != nil {
			return nil, inCluster(name, err)
		}
	}
	return policies, nil
}

func (c *serveCommand) allClusters() (clusterTables, error) {
	return c.Clusters.withDefault(clusterSettings{
		Upstream: c.Upstream, UpstreamPasswordCommand: c.UpstreamPasswordCommand, MaxServerConnections: c.MaxServerConnections,
		AuthFile: c.AuthFile, AuthQuery: c.AuthQuery, JobDatabases: c.JobDatabases,
	})
}

// placeDatabases tells the proxy of the clusters beside the default one.
func (c *serveCommand) placeDatabases(settings *proxy.Settings) error {
	settings.ClusterOf, settings.MaxClusterConnections = map[string]string{}, map[string]int{}
	for name, cluster := range c.Clusters {
		settings.MaxClusterConnections[name] = cluster.MaxServerConnections
	}
	for name, database := range c.Databases {
		if err := c.Clusters.checkName(database.Cluster); err != nil {
			return fmt.Errorf("[databases.%s]: %w", name, err)
		}
		if database.Cluster != "" && database.Cluster != defaultCluster {
			settings.ClusterOf[name] = database.Cluster
		}
	}
	return nil
}
