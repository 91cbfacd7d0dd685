// Package auth decides whether a client may log in, and finds the secret with
// which its backends log in to Postgres.
//
// A client that only listens never gets a backend, so Postgres cannot be left
// to turn it away. Each login therefore reads the role and the database from the
// catalog, by one prepared statement on a service connection. Nothing is cached:
// logins that wait for the same answer share the next look-up, never one that
// has begun, so whatever was committed before a login counts for it.
//
// The checks come in Postgres's order, with its errors. First the password,
// where an unknown role, an expired password and a wrong one look alike to the
// client; the returned error adds the reason for the log. Then AuthenticationOk,
// and then the role's and the database's right to a session. If the look-up
// fails, nobody gets in.
package auth

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/upstream"
)

// The values of Config.Mode.
const (
	SCRAM    = "scram"
	Password = "password"
	Trust    = "trust"
)

// consoleDatabase is the admin console's name, which need not exist in Postgres.
const consoleDatabase = "pgherald"

// maxPasswordChecks bounds the backends that exist only to check a password.
const maxPasswordChecks = 4

// Config says how clients prove who they are.
type Config struct {
	// Upstream and Log are fixed; Reload ignores them. Log defaults to slog.Default().
	Upstream *upstream.Server
	Log      *slog.Logger

	// Mode is SCRAM (the default), Password or Trust.
	Mode string
	// UserFile is the path of a file in the format of PgBouncer's auth_file. It
	// is read again when it changes. SCRAM checks clients against it, and Trust
	// takes from it the passwords with which to log in to Postgres.
	UserFile string
	// Query returns the name and the verifier of the role $1, like PgBouncer's
	// auth_query, for roles that are not in UserFile. Without a UserFile it
	// defaults to reading pg_authid; with one, to refusing those roles.
	Query string
}

// Identity is what a successful login yields.
type Identity struct {
	// Secret logs in to Postgres as the client's role.
	Secret upstream.Secret
	// Defaults changes when a new session of this role in this database would
	// differ from an older one: after ALTER ROLE or ALTER DATABASE ... SET, or
	// when either was dropped and created again.
	Defaults string
}

// Authenticator is safe for concurrent use.
type Authenticator struct {
	upstream *upstream.Server
	log      *slog.Logger
	saltKey  string // makes up salts for roles that have none
	rules    atomic.Pointer[rules]
	catalog  *catalog
	checks   *batcher[passwordCheck, bool]
}

// rules are the part of a Config that Reload replaces.
type rules struct {
	mode  string
	users *userFile // nil without a file
	query string    // "" if the file is the only source of verifiers
}

// New reads the user file, and does not connect. Close releases what it starts.
func New(config Config) (*Authenticator, error) {
	if config.Upstream == nil {
		return nil, errors.New("authentication needs an upstream")
	}
	a := &Authenticator{upstream: config.Upstream, log: cmp.Or(config.Log, slog.Default()), saltKey: rand.Text()}
	if err := a.Reload(config); err != nil {
		return nil, err
	}
	var err error
	if a.catalog, err = newCatalog(config.Upstream, idleTimeout); err != nil {
		return nil, err
	}
	a.checks = newBatcher(maxPasswordChecks, func(ctx context.Context, check passwordCheck) (bool, error) {
		return a.upstream.CheckPassword(ctx, upstream.Login{Database: check.database, User: check.user, Secret: check.secret})
	})
	return a, nil
}

// Reload applies config to the logins that begin from now on. After an error nothing has changed.
func (a *Authenticator) Reload(config Config) error {
	next := &rules{mode: cmp.Or(config.Mode, SCRAM), query: config.Query}
	if next.mode != SCRAM && next.mode != Password && next.mode != Trust {
		return fmt.Errorf("unknown authentication mode %q: use %s, %s or %s", next.mode, SCRAM, Password, Trust)
	}
	if config.UserFile == "" {
		next.query = cmp.Or(next.query, defaultQuery)
	} else {
		next.users = &userFile{path: config.UserFile, log: a.log}
		if err := next.users.load(); err != nil {
			return err
		}
	}
	a.rules.Store(next)
	return nil
}

// Close fails the logins that wait for Postgres, and closes the service connections.
func (a *Authenticator) Close() {
	a.checks.close()
	a.catalog.close()
}

// Check runs the look-up that a login would, for the service role.
func (a *Authenticator) Check(ctx context.Context) error {
	asked := question{user: a.upstream.ServiceRole(), database: a.upstream.ServiceDatabase()}
	if rules := a.rules.Load(); rules.mode == SCRAM {
		asked.query = rules.query
	}
	_, err := a.catalog.lookUp(ctx, asked)
	return err
}

// Authenticate runs the exchange with a client that has sent its start-up
// packet, up to and including AuthenticationOk. The caller sends the error,
// which may follow AuthenticationOk, as in Postgres. A client that leaves, as
// psql does to prompt for the password, gives io.EOF.
//
// An empty database is a physical replication connection.
func (a *Authenticator) Authenticate(ctx context.Context, conn net.Conn, user, database string) (Identity, error) {
	l := login{Authenticator: a, rules: a.rules.Load(), conn: conn, user: user, database: database}
	var identity Identity
	if err := handshake.Serve(ctx, conn, func() (err error) {
		identity, err = l.run(ctx)
		return err
	}); err != nil {
		return Identity{}, err
	}
	return identity, nil
}
