package proxy

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/pgherald/pgherald/internal/poolconfig"
)

const (
	sessionMode = "session"

	standardIsolation = "standard"
	strictIsolation   = "strict"
)

// withDefaults checks the settings and returns a copy in which no default is left to fill in.
func (s Settings) withDefaults() (*Settings, error) {
	s.Databases, s.Roles, s.Aliases = maps.Clone(s.Databases), maps.Clone(s.Roles), maps.Clone(s.Aliases)
	s.ClusterOf, s.MaxClusterConnections = maps.Clone(s.ClusterOf), maps.Clone(s.MaxClusterConnections)
	s.Readers = maps.Clone(s.Readers)
	if err := s.checkReaders(); err != nil {
		return nil, err
	}
	if err := s.Pool.Check(); err != nil {
		return nil, err
	}
	for kind, overrides := range map[string]map[string]PoolSettings{"database": s.Databases, "role": s.Roles} {
		for name, override := range overrides {
			if err := override.Check(); err != nil {
				return nil, fmt.Errorf("%s %q: %w", kind, name, err)
			}
		}
	}
	if min(s.MaxClients, s.MaxChannels, s.MaxStatements, s.StatementCache) < 0 || s.LoginTimeout < 0 {
		return nil, fmt.Errorf("a limit or timeout is negative")
	}
	if err := s.checkClusters(); err != nil {
		return nil, err
	}
	for alias, database := range s.Aliases {
		if alias == "" || database == "" || s.isConsole(alias) || database == consoleDatabase {
			return nil, fmt.Errorf("%q cannot be an alias of %q: a name is empty, or is the admin console's", alias, database)
		}
	}
	if s.RequireTLS && s.TLS == nil {
		return nil, fmt.Errorf("TLS is required but has no certificate")
	}
	for name, override := range s.Databases {
		s.Databases[name] = override.In(poolconfig.Databases)
	}
	for name, override := range s.Roles {
		s.Roles[name] = override.In(poolconfig.Roles)
	}
	defaults := Defaults()
	s.Pool = s.Pool.Over(defaults.Pool)
	s.MaxClients = cmp.Or(s.MaxClients, defaults.MaxClients)
	s.MaxBuffered = cmp.Or(s.MaxBuffered, defaults.MaxBuffered)
	s.MaxChannels = cmp.Or(s.MaxChannels, defaults.MaxChannels)
	s.MaxStatements = cmp.Or(s.MaxStatements, defaults.MaxStatements)
	s.StatementCache = cmp.Or(s.StatementCache, defaults.StatementCache)
	s.LoginTimeout = cmp.Or(s.LoginTimeout, defaults.LoginTimeout)
	return &s, nil
}

func (s *Settings) checkClusters() error {
	for name, connections := range s.MaxClusterConnections {
		if err := checkBudget(connections); err != nil {
			return fmt.Errorf("cluster %q: %w", name, err)
		}
	}
	for alias := range s.ClusterOf {
		if s.isConsole(alias) {
			return fmt.Errorf("database %q is the admin console, and cannot be given a cluster", alias)
		}
	}
	return checkBudget(s.MaxServerConnections)
}

// of returns the settings in force for a pool.
func (s *Settings) of(database, user string) PoolSettings {
	own := s.Roles[user].Over(s.Databases[database]).Over(s.Pool).InForce()
	if _, reads := s.Readers[database]; reads {
		own.Mode = "transaction"
	}
	return own
}

func (s *Settings) checkReaders() error {
	for alias, staleness := range s.Readers {
		switch {
		case staleness < 0:
			return fmt.Errorf("database %q: max_staleness is negative", alias)
		case s.Databases[alias].Mode == sessionMode:
			return fmt.Errorf("database %q reads from standbys, for which each transaction must be free to go to another server: it cannot pool by session", alias)
		}
	}
	return nil
}

// resolve returns the name in Postgres of what a client has asked for.
func (s *Settings) resolve(alias string) string { return cmp.Or(s.Aliases[alias], alias) }

func (s *Settings) isConsole(database string) bool {
	return database == consoleDatabase || database == s.ConsoleAlias && database != ""
}

func (s *Settings) isBalancer(remote net.Addr) bool {
	tcp, isTCP := remote.(*net.TCPAddr)
	return isTCP && slices.ContainsFunc(s.ProxyNetworks, func(network netip.Prefix) bool {
		return network.Contains(tcp.AddrPort().Addr().Unmap().WithZone(""))
	})
}

// Check returns the error that Reload would.
func (s Settings) Check() error {
	_, err := s.withDefaults()
	return err
}
