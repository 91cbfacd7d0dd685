package proxy

import (
	"cmp"
	"fmt"
	"maps"
	"time"

	"github.com/pgherald/pgherald/internal/pool"
)

const (
	transactionMode = "transaction"
	sessionMode     = "session"
)

// withDefaults checks the settings and returns a copy in which no default is left to fill in.
func (s Settings) withDefaults() (*Settings, error) {
	s.Databases, s.Roles = maps.Clone(s.Databases), maps.Clone(s.Roles)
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
	if s.RequireTLS && s.TLS == nil {
		return nil, fmt.Errorf("TLS is required but has no certificate")
	}
	s.Pool = s.Pool.over(PoolSettings{Mode: transactionMode, Size: 20, WaitTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, Lifetime: time.Hour})
	s.MaxClients = cmp.Or(s.MaxClients, 20_000)
	s.MaxChannels = cmp.Or(s.MaxChannels, 10_000)
	s.MaxStatements = cmp.Or(s.MaxStatements, 10_000)
	s.StatementCache = cmp.Or(s.StatementCache, 500)
	s.LoginTimeout = cmp.Or(s.LoginTimeout, 30*time.Second)
	return &s, nil
}

func (s *Settings) of(database, user string) PoolSettings {
	role := s.Roles[user]
	role.MaxDatabaseBackends = 0
	return role.over(s.Databases[database].over(s.Pool))
}

func (p PoolSettings) check() error {
	if p.Mode != "" && p.Mode != transactionMode && p.Mode != sessionMode {
		return fmt.Errorf("pool mode %q is neither %s nor %s", p.Mode, transactionMode, sessionMode)
	}
	if min(p.Size, p.MaxDatabaseBackends) < 0 || min(p.WaitTimeout, p.IdleTimeout, p.Lifetime, p.IdleInTransactionTimeout) < 0 {
		return fmt.Errorf("a pool's size or timeout is negative")
	}
	return nil
}

// over fills the zero fields from base.
func (p PoolSettings) over(base PoolSettings) PoolSettings {
	return PoolSettings{
		Mode:                     cmp.Or(p.Mode, base.Mode),
		Size:                     cmp.Or(p.Size, base.Size),
		MaxDatabaseBackends:      cmp.Or(p.MaxDatabaseBackends, base.MaxDatabaseBackends),
		WaitTimeout:              cmp.Or(p.WaitTimeout, base.WaitTimeout),
		IdleTimeout:              cmp.Or(p.IdleTimeout, base.IdleTimeout),
		Lifetime:                 cmp.Or(p.Lifetime, base.Lifetime),
		IdleInTransactionTimeout: cmp.Or(p.IdleInTransactionTimeout, base.IdleInTransactionTimeout),
	}
}

func (p PoolSettings) forPool() pool.Settings {
	return pool.Settings{
		Size: p.Size, MaxOfDatabase: p.MaxDatabaseBackends,
		WaitTimeout: p.WaitTimeout, IdleTimeout: p.IdleTimeout, Lifetime: p.Lifetime,
	}
}
