// Package auth decides whether a client may log in, and finds the secret with
// which its backends log in to Postgres.
//
// A client that only listens never gets a backend, so Postgres cannot be left
// to turn it away. Each login therefore reads the role and the database from the
// catalog, by one prepared statement on a service connection. Logins that wait
// for the same answer share the next look-up, never one that has begun, so whatever
// was committed before a login counts for it. Only frequent ones trust an
// earlier answer, for Config.CacheTTL.
//
// The checks come in Postgres's order, with its errors. First the password,
// where an unknown role, an expired password and a wrong one look alike to the
// client; the returned error adds the reason for the log. Then AuthenticationOk,
// and then the role's and the database's right to a session. If the look-up
// fails, nobody gets in, except to the admin console: see console.go.
package auth

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/hba"
	"github.com/pgherald/pgherald/internal/upstream"
)

// The values of Config.Mode.
const (
	SCRAM    = "scram"
	MD5      = "md5" // SCRAM for a role that has a verifier, as in Postgres
	Cert     = "cert"
	HBA      = "hba" // the rules of Config.HBAFile choose among the others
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

	// Mode is SCRAM by default.
	Mode string
	// HBAFile is the path of the rules for the mode HBA, in the format of pg_hba.conf.
	HBAFile string
	// ClientCA says that the TLS handshake verifies clients' certificates.
	ClientCA bool
	// ConsoleAlias is a second name of the admin console, or "".
	ConsoleAlias string
	// UserFile is the path of a file in the format of PgBouncer's auth_file. It
	// is read again when it changes. SCRAM and MD5 check clients against it;
	// Trust and Cert take from it the passwords with which to log in to Postgres.
	UserFile string
	// Query returns the name and the verifier of the role $1, like PgBouncer's
	// auth_query, for roles that are not in UserFile. Without a UserFile it
	// defaults to reading pg_authid; with one, to refusing those roles.
	Query string
	// CacheTTL is how long frequent logins may trust a look-up. 0 asks each time.
	CacheTTL time.Duration
}

// Identity is what a successful login yields.
type Identity struct {
	// Secret logs in to Postgres as the client's role.
	Secret upstream.Secret
	// Defaults changes when a new session of this role in this database would
	// differ from an older one: after ALTER ROLE or ALTER DATABASE ... SET, or
	// when either was dropped and created again.
	Defaults string
	// LoginTrigger is set if the database has a login event trigger.
	LoginTrigger bool
	// Seen is when Postgres was asked for all this.
	Seen time.Time
	// Role and Proof serve to find out later whether the client could still log in.
	Role  upstream.Role
	Proof Proof
	// ConfigStamp changes when Postgres reloads its configuration, and with it pg_hba.conf.
	ConfigStamp string
	// ConsoleUser is OwnAccount for the account that runs pgherald, and otherwise empty.
	ConsoleUser string
}

// Authenticator is safe for concurrent use.
type Authenticator struct {
	upstream *upstream.Server
	log      *slog.Logger
	saltKey  string // makes up salts for roles that have none
	rules    atomic.Pointer[rules]
	catalog  *catalog
	memory   memory
	recent   recent
	checks   *batcher[passwordCheck, bool]
}

// rules are the part of a Config that Reload replaces.
type rules struct {
	mode  string
	users *userFile // nil without a file
	query string    // "" if the file is the only source of verifiers

	hba          hba.Rules
	consoleAlias string
	cacheTTL     time.Duration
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
	apply, err := a.Prepare(config)
	if err == nil {
		apply()
	}
	return err
}

// Prepare is Reload in two steps, of which only the first can fail.
func (a *Authenticator) Prepare(config Config) (apply func(), err error) {
	next := &rules{mode: cmp.Or(config.Mode, SCRAM), query: config.Query, consoleAlias: config.ConsoleAlias, cacheTTL: config.CacheTTL}
	if err := next.loadMethods(config); err != nil {
		return nil, err
	}
	if config.UserFile == "" {
		next.query = cmp.Or(next.query, defaultQuery)
	} else {
		next.users = &userFile{path: config.UserFile, log: a.log}
		if err := next.users.load(); err != nil {
			return nil, err
		}
	}
	return func() {
		if last := a.rules.Swap(next); last == nil || last.query != next.query {
			a.memory.clear() // the new query may be meant to keep some of those roles out
		}
	}, nil
}

func (r *rules) loadMethods(config Config) (err error) {
	_, known := methods[r.mode]
	switch {
	case r.mode == HBA && config.HBAFile == "":
		return errors.New("--auth hba needs --auth-hba-file")
	case r.mode == HBA:
		if r.hba, err = hba.Load(config.HBAFile); err != nil {
			return fmt.Errorf("--auth-hba-file: %w", err)
		}
	case !known:
		return fmt.Errorf("unknown authentication mode %q", r.mode)
	case config.HBAFile != "":
		return fmt.Errorf("--auth %s would ignore the rules of --auth-hba-file: use --auth hba", r.mode)
	}
	if !config.ClientCA && r.uses(func(rule hba.Rule) bool { return rule.ClientCert != "" }) {
		return errors.New("logins by certificate need --client-tls-ca-file")
	}
	return nil
}

// uses reports whether any client can meet such a rule.
func (r *rules) uses(such func(hba.Rule) bool) bool {
	return such(methods[r.mode]) || slices.ContainsFunc(r.hba, such)
}

// Close fails the logins that wait for Postgres, and closes the service connections.
func (a *Authenticator) Close() {
	a.checks.close()
	a.catalog.close()
}

// Check runs the look-up that a login would, for the service role.
func (a *Authenticator) Check(ctx context.Context) error {
	asked := question{user: a.upstream.ServiceRole(), database: a.upstream.ServiceDatabase()}
	if rules := a.rules.Load(); rules.uses(readsVerifier) {
		asked.query = rules.query
	}
	_, err := a.catalog.lookUp(ctx, asked)
	return err
}

func readsVerifier(rule hba.Rule) bool { return rule.Method == hba.SCRAM || rule.Method == hba.MD5 }

// Request is what a client's start-up packet asks for.
type Request struct {
	// LastWords, if set, gets the messages up to AuthenticationOk for the caller to send, with whatever follows them.
	LastWords *[]byte
	User      string
	// Database is the name in Postgres. It is empty for physical replication.
	Database string
	// Alias is the name that the client gave, if that is another. The rules of HBAFile see this one.
	Alias string
	// Console asks for the admin console, by whichever name.
	Console bool
	// Wait has a login, other than to the console, wait for a Postgres that is away, until its context ends.
	Wait bool
}

// Authenticate is Login for a database under its own name.
func (a *Authenticator) Authenticate(ctx context.Context, conn net.Conn, user, database string) (Identity, error) {
	return a.Login(ctx, conn, Request{User: user, Database: database})
}

// Login runs the exchange with a client that has sent its start-up packet, up
// to and including AuthenticationOk. The caller sends the error, which may
// follow AuthenticationOk, as in Postgres. A client that leaves, as psql does
// to prompt for the password, gives io.EOF.
func (a *Authenticator) Login(ctx context.Context, conn net.Conn, request Request) (Identity, error) {
	l := login{Authenticator: a, rules: a.rules.Load(), conn: conn, lastWords: request.LastWords, user: request.User, database: request.Database, alias: cmp.Or(request.Alias, request.Database)}
	if l.waits = request.Wait && !request.Console; request.Console {
		l.database, l.console = consoleDatabase, true
	}
	var identity Identity
	if err := handshake.Serve(ctx, conn, func() (err error) {
		identity, err = l.run(ctx)
		return err
	}); err != nil {
		return Identity{}, err
	}
	return identity, nil
}
