package proxy

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	sessionclient "github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/wire"
)

// rolePool is the pool of one database and role, with what its clients share. It is that pool's pool.Source.
type rolePool struct {
	*pool.Pool
	poolKey
	database  *database
	shared    sessionclient.Shared
	identity  atomic.Pointer[auth.Identity] // of the latest login
	noting    sync.Mutex                    // held to replace identity
	lastFault atomic.Pointer[time.Time]     // when a failure to open a backend was last logged
	admission admission
	eviction  eviction
	reading   reading
}

func (p *rolePool) Forget() { p.shared.Forget() }

func (p *rolePool) KeyCheck() func(context.Context) error {
	login := upstream.Login{Database: p.database.name, User: p.user, Secret: p.identity.Load().Secret}
	if login.Secret == (upstream.Secret{}) {
		return nil
	}
	return func(ctx context.Context) error {
		_, err := p.database.cluster.Upstream.CheckPassword(ctx, login)
		if p.identity.Load().Secret != login.Secret {
			return nil // a login has brought a newer one meanwhile
		}
		return err
	}
}

// logFault is quiet about the attempts that follow each other while a fault lasts.
func (p *rolePool) logFault(err error) {
	if now, last := time.Now(), p.lastFault.Load(); (last == nil || now.Sub(*last) > 10*time.Second) && p.lastFault.CompareAndSwap(last, &now) {
		p.database.cluster.log.Warn("cannot open a backend", "database", p.alias, "user", p.user, "error", err)
	}
}

func (p *rolePool) backends() (list []*backend) {
	for _, conn := range p.Conns() {
		list = append(list, conn.(*backend))
	}
	return list
}

func (p *rolePool) TimedOut(clients int) error {
	stats := p.Stats()
	err := wire.Errorf("53300", "timed out after %v waiting for a backend of database %q and role %q", stats.WaitTimeout, p.alias, p.user)
	attributes := []any{"database", p.alias, "user", p.user, "clients", clients}
	switch {
	case stats.Paused:
		err.Detail = "The database is paused."
	case stats.Active == 0 && upstream.IsAway(stats.Failure):
		p.database.cluster.log.Warn("clients timed out waiting for Postgres", append(attributes, "error", stats.Failure)...)
		return stats.Failure
	default:
		err.Detail = fmt.Sprintf("The pool has %d of %d backends, and all are in use.", stats.Active, stats.Size)
		err.Hint = "SHOW CLIENTS in the admin console tells who holds them, and why."
		if stats.BlockedBy != "" {
			err.Detail += " It cannot grow because " + stats.BlockedBy + " is reached."
		} else if stats.Failure != nil {
			err.Detail += fmt.Sprintf(" It cannot grow: %v.", stats.Failure)
		}
	}
	if pinned, reasons := p.pins(); pinned > 0 {
		err.Hint = strings.TrimSpace(fmt.Sprintf("Clients have pinned %d of them: %s. %s", pinned, reasons, err.Hint))
		attributes = append(attributes, "pinned", pinned, "why", reasons)
	}
	p.database.cluster.log.Warn("clients timed out waiting for a backend", attributes...)
	return err
}

// pins counts the clients that keep their backend between transactions, and sums up why.
func (p *rolePool) pins() (pinned int, reasons string) {
	counts := map[string]int{}
	for _, b := range p.backends() {
		if c := b.owner.Load(); c != nil {
			if reason := c.pinned(); reason != "" {
				pinned++
				counts[reason]++
			}
		}
	}
	var list []string
	for _, reason := range slices.Sorted(maps.Keys(counts)) {
		list = append(list, fmt.Sprintf("%s (%d)", reason, counts[reason]))
	}
	return pinned, strings.Join(list, "; ")
}

func (c *client) pinned() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session.Pinned()
}
