package proxy

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/pool"
)

const (
	transactionMode = "transaction"
	sessionMode     = "session"

	standardIsolation = "standard"
	strictIsolation   = "strict"
)

// withDefaults checks the settings and returns a copy in which no default is left to fill in.
func (s Settings) withDefaults() (*Settings, error) {
	s.Databases, s.Roles, s.Aliases = maps.Clone(s.Databases), maps.Clone(s.Roles), maps.Clone(s.Aliases)
	s.ClusterOf, s.MaxClusterConnections = maps.Clone(s.ClusterOf), maps.Clone(s.MaxClusterConnections)
	if err := s.Pool.check(); err != nil {
		return nil, err
	}
	for kind, overrides := range map[string]map[string]PoolSettings{"database": s.Databases, "role": s.Roles} {
		for name, override := range overrides {
			if err := override.check(); err != nil {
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
	s.Pool = s.Pool.over(PoolSettings{Mode: transactionMode, Isolation: strictIsolation, Size: 20, ReserveTimeout: 5 * time.Second, WaitTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, Lifetime: time.Hour})
	s.MaxClients = cmp.Or(s.MaxClients, 20_000)
	s.MaxBuffered = cmp.Or(s.MaxBuffered, 128<<20)
	s.MaxChannels = cmp.Or(s.MaxChannels, 10_000)
	s.MaxStatements = cmp.Or(s.MaxStatements, 10_000)
	s.StatementCache = cmp.Or(s.StatementCache, 500)
	s.LoginTimeout = cmp.Or(s.LoginTimeout, 30*time.Second)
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

func (s *Settings) of(database, user string) PoolSettings {
	ofRole, ofDatabase := s.Roles[user], s.Databases[database]
	ofRole.MaxDatabaseBackends, ofDatabase.MaxRoleBackends = 0, 0
	ofRole.MaxDatabaseClients, ofDatabase.MaxRoleClients = 0, 0
	return ofRole.over(ofDatabase.over(s.Pool))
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

func (p PoolSettings) check() error {
	if p.Mode != "" && p.Mode != transactionMode && p.Mode != sessionMode {
		return fmt.Errorf("pool mode %q is neither %s nor %s", p.Mode, transactionMode, sessionMode)
	}
	if p.Isolation != "" && p.Isolation != standardIsolation && p.Isolation != strictIsolation {
		return fmt.Errorf("isolation %q is neither %s nor %s", p.Isolation, standardIsolation, strictIsolation)
	}
	if min(p.Size, p.MaxDatabaseBackends, p.MaxRoleBackends, p.MinSize+1, p.ReserveSize+1) < 0 ||
		min(p.ReserveTimeout, p.WaitTimeout, p.IdleTimeout, p.Lifetime, p.IdleInTransactionTimeout) < 0 {
		return fmt.Errorf("a pool's size or timeout is negative")
	}
	return nil
}

// over fills the zero fields from base.
func (p PoolSettings) over(base PoolSettings) PoolSettings {
	return PoolSettings{
		Mode:                     cmp.Or(p.Mode, base.Mode),
		Isolation:                cmp.Or(p.Isolation, base.Isolation),
		Size:                     cmp.Or(p.Size, base.Size),
		MinSize:                  cmp.Or(p.MinSize, base.MinSize),
		ReserveSize:              cmp.Or(p.ReserveSize, base.ReserveSize),
		ReserveTimeout:           cmp.Or(p.ReserveTimeout, base.ReserveTimeout),
		MaxRoleBackends:          cmp.Or(p.MaxRoleBackends, base.MaxRoleBackends),
		MaxDatabaseBackends:      cmp.Or(p.MaxDatabaseBackends, base.MaxDatabaseBackends),
		MaxRoleClients:           cmp.Or(p.MaxRoleClients, base.MaxRoleClients),
		MaxDatabaseClients:       cmp.Or(p.MaxDatabaseClients, base.MaxDatabaseClients),
		WaitTimeout:              cmp.Or(p.WaitTimeout, base.WaitTimeout),
		IdleTimeout:              cmp.Or(p.IdleTimeout, base.IdleTimeout),
		Lifetime:                 cmp.Or(p.Lifetime, base.Lifetime),
		IdleInTransactionTimeout: cmp.Or(p.IdleInTransactionTimeout, base.IdleInTransactionTimeout),
	}
}

func (p PoolSettings) forPool() pool.Settings {
	return pool.Settings{
		Size: p.Size, MinSize: min(max(p.MinSize, 0), p.Size), ReserveSize: max(p.ReserveSize, 0), ReserveTimeout: p.ReserveTimeout,
		MaxOfDatabase: p.MaxDatabaseBackends, MaxOfUser: p.MaxRoleBackends,
		WaitTimeout: p.WaitTimeout, IdleTimeout: p.IdleTimeout, Lifetime: p.Lifetime,
	}
}
