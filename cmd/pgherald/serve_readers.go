package main

import (
	"fmt"
	"time"

	"github.com/pgherald/pgherald/proxy"
)

func (d databaseOverride) readsFromStandbys() bool { return d.Target != nil && *d.Target == "standby" }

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
