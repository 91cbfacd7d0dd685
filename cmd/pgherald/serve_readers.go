package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy"
)

func (d databaseOverride) readsFromStandbys() bool { return d.Target != nil && *d.Target == "standby" }

// readersOf lists the databases that read from a cluster's standbys.
func (c *serveCommand) readersOf(cluster string) (names []string) {
	for name, database := range c.Databases {
		if database.readsFromStandbys() && cmp.Or(database.Cluster, defaultCluster) == cluster {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (c *serveCommand) addReaders(settings *proxy.Settings) error {
	settings.Readers = map[string]time.Duration{}
	for name, database := range c.Databases {
		switch {
		case database.readsFromStandbys() && database.MaxStaleness != nil:
			settings.Readers[name] = *database.MaxStaleness
		case database.readsFromStandbys():
			settings.Readers[name] = 0
		case database.MaxStaleness != nil:
			return fmt.Errorf(`database %q: max_staleness needs target = "standby", since the primary is never stale`, name)
		}
	}
	return nil
}
