package upstream

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// rolesHashSQL changes when a role is created, dropped or renamed, or gains or loses LOGIN.
const rolesHashSQL = `(SELECT pg_catalog.sum(pg_catalog.hashtextextended(pg_catalog.concat(oid, rolcanlogin, rolname), 0))
	FROM pg_catalog.pg_roles)`

// rolesSQL gives names as the bytes that a client sends.
const rolesSQL = `SET LOCAL client_encoding = SQL_ASCII; SELECT oid, rolname, rolcanlogin FROM pg_catalog.pg_roles`

// Roles are those that Watch last saw. They never change.
type Roles struct {
	seen       time.Time
	generation uint64
	hash       string
	canLogIn   map[string]bool   // by oid
	oids       map[string]string // by name
}

// Role is a role as a login found it.
type Role struct {
	Name, OID  string
	Generation uint64 // of the Server
	Seen       time.Time
}

// Fate says what has become of a role. It knows of nothing if the login is newer than the list.
func (r *Roles) Fate(role Role) (dropped, noLogin bool) {
	if r == nil || !r.seen.After(role.Seen) {
		return false, false
	}
	oid := role.OID
	if role.Generation != r.generation {
		oid = r.oids[role.Name] // another server may number its roles in another way
	}
	canLogIn, exists := r.canLogIn[oid]
	return !exists, exists && !canLogIn
}

// Roles does no I/O. It is nil until Watch has made a check.
func (s *Server) Roles() *Roles { return s.roles.Load() }

// noteRoles reads the roles again if their hash, from a check that began at that time, has changed.
func (w *watcher) noteRoles(ctx context.Context, conn *pgconn.PgConn, hash string, began time.Time) {
	next := Roles{seen: began, generation: w.Generation(), hash: hash}
	if last := w.roles.Load(); last != nil && last.hash == hash {
		next.canLogIn, next.oids = last.canLogIn, last.oids
		w.roles.Store(&next)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	// The hash is read again, since the list may be newer than the check.
	results, err := conn.Exec(ctx, rolesSQL+" UNION ALL SELECT NULL, "+rolesHashSQL+"::pg_catalog.text, NULL").ReadAll()
	if err != nil {
		return // the next check tries again, or finds the connection broken
	}
	next.canLogIn, next.oids = map[string]bool{}, map[string]string{}
	for _, row := range results[len(results)-1].Rows {
		if row[0] == nil {
			next.hash = string(row[1])
			continue
		}
		next.canLogIn[string(row[0])] = string(row[2]) == "t"
		next.oids[string(row[1])] = string(row[0])
	}
	w.roles.Store(&next)
}
