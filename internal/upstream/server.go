// Package upstream opens connections to the Postgres behind the proxy.
//
// One DSN names the hosts, how to reach them, and the service role. A service
// connection is an ordinary pgconn connection as that role. A backend, from
// [Server.Connect], logs in as a client's role with the [Secret] that the
// client's own login gave, and is returned as a bare socket of which nothing
// has been read beyond ReadyForQuery. Of the DSN it takes only the route and
// the security settings: neither the password nor run-time parameters.
//
// With one host, that host is used whatever it is, unless the DSN has
// target_session_attrs. Otherwise a suitable one, by default the primary, is looked
// for at the first connection, and again whenever it cannot be reached or turns out
// to be unsuitable; the connection that noticed is then tried once more.
// [Server.Watch] notices by itself, and cuts the connections to the old server.
// [Standbys] follows the other hosts, for readers.
// Every failure holds a *pgconn.PgError: Postgres's refusal, or 08006 with the cause.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

// defaultConnectTimeout bounds a login to one host if the DSN has no connect_timeout.
const defaultConnectTimeout = 10 * time.Second

// slotAttempts is how often a service connection is tried while Postgres is full. Each refusal makes room.
const slotAttempts = 4

// Server is a Postgres server, or a primary and its standbys.
type Server struct {
	target     atomic.Pointer[target]
	generation atomic.Uint64
	health     atomic.Pointer[Health]
	nudged     chan struct{}
	budget     Budget
	links      links
	roles      atomic.Pointer[Roles]
	password   *passwordCommand
	standbys   *Standbys
}

// target is what one reading of the DSN says, and what was found there.
type target struct {
	config   *pgx.ConnConfig
	hosts    []*host
	password *passwordCommand // the Server's

	primary   atomic.Pointer[host]   // where connections go; the first host until a search has succeeded
	first     atomic.Pointer[host]   // what the first search found, which Watch may never see
	searching chan struct{}          // held by the one search in progress
	searched  atomic.Pointer[search] // the last search that ended
}

// host is one entry of the DSN's host list.
type host struct {
	network, address string
	// routes are indexes into the list that routesOf returns: one, or two for sslmode allow and prefer.
	routes []int
}

// New parses dsn as libpq would, environment included. It does not connect.
func New(dsn string) (*Server, error) {
	t, err := newTarget(dsn)
	if err != nil {
		return nil, err
	}
	s := &Server{nudged: make(chan struct{}, 1), budget: noBudget{}, links: links{all: map[*link]struct{}{}}}
	s.password = &passwordCommand{running: make(chan struct{}, 1)}
	s.standbys = newStandbys(s)
	t.password = s.password
	s.target.Store(t)
	return s, nil
}

// Reload reads dsn, the password file and the certificates, and returns the call that puts them in force for new connections.
func (s *Server) Reload(dsn string) (apply func(), err error) {
	next, err := newTarget(dsn)
	if err != nil {
		return nil, err
	}
	next.password = s.password
	return func() {
		old := s.target.Load()
		for _, h := range next.hosts {
			if h.address == old.primary.Load().address {
				next.primary.Store(h)
			}
		}
		s.target.Store(next)
		if a, b := old.config, next.config; !next.hasHostsOf(old) || a.User != b.User || a.Password != b.Password || a.Database != b.Database {
			s.generation.Add(1)
		}
		s.nudge()
	}, nil
}

// Generation changes when a service connection that is open no longer shows how a new one would fare.
func (s *Server) Generation() uint64 { return s.generation.Load() }

func (t *target) hasHostsOf(other *target) bool {
	return slices.EqualFunc(t.hosts, other.hosts, func(a, b *host) bool { return a.address == b.address })
}

func newTarget(dsn string) (*target, error) {
	config, err := parseDSN(dsn)
	if err != nil {
		return nil, fmt.Errorf("invalid upstream DSN: %w", err)
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, defaultConnectTimeout)
	config.Database = cmp.Or(config.Database, config.User)
	if _, named := config.RuntimeParams["application_name"]; !named {
		config.RuntimeParams["application_name"] = "pgherald"
	}
	t := &target{config: config, searching: make(chan struct{}, 1)}
	for i, route := range routesOf(&config.Config) {
		network, address := pgconn.NetworkAddress(route.Host, route.Port)
		if len(t.hosts) == 0 || t.hosts[len(t.hosts)-1].address != address {
			t.hosts = append(t.hosts, &host{network: network, address: address})
		}
		last := t.hosts[len(t.hosts)-1]
		last.routes = append(last.routes, i)
	}
	t.primary.Store(t.hosts[0])
	if len(t.hosts) > 1 && config.ValidateConnect == nil {
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary // LISTEN and NOTIFY need it
	}
	return t, nil
}

// withoutDSN is the text of a parse error without the DSN, in which pgx can
// only hide the password if it is well formed.
func withoutDSN(err error) string {
	var parse *pgconn.ParseConfigError
	if !errors.As(err, &parse) {
		return err.Error()
	}
	blank := *parse
	blank.ConnString = ""
	text := strings.TrimPrefix(blank.Error(), "cannot parse ``: ")
	if strings.HasPrefix(text, "failed to parse as") { // the cause quotes pieces of the DSN
		text, _, _ = strings.Cut(text, " (")
		text += "; expected postgres://role:password@host:port/database with special characters percent-encoded, or key=value pairs"
	}
	return text
}

func routesOf(config *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
}

// configFor returns a copy of the configuration that takes only these routes, in this order.
// It picks from the copy because pgx ties a client certificate to the identity of a tls.Config.
func (t *target) configFor(routes ...int) *pgx.ConnConfig {
	config := t.config.Copy()
	all := routesOf(&config.Config)
	first := all[routes[0]]
	config.Host, config.Port, config.TLSConfig, config.Fallbacks = first.Host, first.Port, first.TLSConfig, nil
	for _, route := range routes[1:] {
		config.Fallbacks = append(config.Fallbacks, all[route])
	}
	return config
}

// Primary is the address to which connections go at present.
func (s *Server) Primary() string { return s.target.Load().primary.Load().address }

// ServiceRole is the DSN's role.
func (s *Server) ServiceRole() string { return s.target.Load().config.User }

// ServiceDatabase is the DSN's database.
func (s *Server) ServiceDatabase() string { return s.target.Load().config.Database }

// ServiceSecret is the service role's password, if it has one.
func (s *Server) ServiceSecret() Secret {
	if s.password.load().command != "" {
		return Secret{fromCommand: true}
	}
	return Password(s.target.Load().config.Password)
}

// ServiceConfig returns a configuration of the caller's own, for the service
// role in database ("" is the DSN's). It finds the primary by itself, so it can be kept.
func (s *Server) ServiceConfig(database string) *pgx.ConnConfig {
	t := s.target.Load()
	var routes []int
	for _, h := range t.primaryFirst() {
		routes = append(routes, h.routes...)
	}
	return s.serviceConfig(t, database, routes)
}

func (s *Server) serviceConfig(t *target, database string, routes []int) *pgx.ConnConfig {
	config := t.configFor(routes...)
	config.Database = cmp.Or(database, config.Database)
	s.supervise(t, &config.Config)
	return config
}

// ConnectService connects to database ("" is the DSN's) as the service role.
func (s *Server) ConnectService(ctx context.Context, database string) (conn *pgconn.PgConn, err error) {
	for range slotAttempts {
		err = s.onPrimary(ctx, func(t *target, h *host) (err error) {
			conn, err = t.connectAsService(ctx, &s.serviceConfig(t, database, h.routes).Config)
			return h.explain(err)
		})
		if refusal, refused := errors.AsType[*pgconn.PgError](err); !refused || refusal.Code != "53300" || refusal.Routine == "" {
			break
		}
	}
	return conn, err
}

// connectPlain opens a service connection that is outside the budget, and is never cut.
func (t *target) connectPlain(ctx context.Context, h *host) (*pgconn.PgConn, error) {
	conn, err := t.connectAsService(ctx, &t.configFor(h.routes...).Config)
	return conn, h.explain(err)
}

func (t *target) connectAsService(ctx context.Context, config *pgconn.Config) (conn *pgconn.PgConn, err error) {
	err = t.withPassword(ctx, func(password string) (err error) {
		config.Password = password
		conn, err = pgconn.ConnectConfig(ctx, config)
		return err
	})
	return conn, err
}

// withPassword logs in with the service role's password, and once more if that is refused and the command has another.
func (t *target) withPassword(ctx context.Context, logIn func(password string) error) error {
	password, err := t.password.get(ctx, t.config.Password)
	if err != nil {
		return err
	}
	refusal := logIn(password)
	if !t.password.noteRefusal(refusal) {
		return refusal
	}
	renewed, err := t.password.get(ctx, t.config.Password)
	if err != nil || renewed == password {
		return cmp.Or(err, refusal)
	}
	return logIn(renewed)
}

// unavailable is a failure that is not Postgres's refusal. The client is sent
// the PgError; errors.Is still finds the cause.
type unavailable struct {
	report *pgconn.PgError
	cause  error
}

func (u *unavailable) Error() string   { return u.report.Message }
func (u *unavailable) Unwrap() []error { return []error{u.report, u.cause} }

// IsAway reports whether a failure to connect may pass by itself: Postgres cannot
// be reached, is starting or stopping, or is not the primary. A fault in the settings, such as a certificate, will not.
func IsAway(err error) bool {
	failure, ours := errors.AsType[*unavailable](err)
	if !ours {
		refusal, refused := errors.AsType[*pgconn.PgError](err)
		return refused && slices.Contains([]string{"08006", "57P01", "57P02", "57P03"}, refusal.Code)
	}
	if attempts, joined := failure.cause.(interface{ Unwrap() []error }); joined {
		return slices.ContainsFunc(attempts.Unwrap(), IsAway)
	}
	if network, found := errors.AsType[*net.OpError](failure.cause); found && network.Op != "remote error" { // which is a TLS alert
		return true
	}
	return errors.As(failure.cause, new(*net.DNSError)) || slices.ContainsFunc([]error{
		io.EOF, io.ErrUnexpectedEOF, context.DeadlineExceeded, context.Canceled, pgconn.ErrConnClosed,
		pgconn.ErrStandbyConnection, pgconn.ErrPrimaryConnection, pgconn.ErrReadOnlyConnection, pgconn.ErrReadWriteConnection,
	}, func(passing error) bool { return errors.Is(failure.cause, passing) })
}

// explain turns the failure of a connection to h into one that a client can be sent.
func (h *host) explain(err error) error {
	if err == nil {
		return nil
	}
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return refusal
	}
	return &unavailable{wire.Errorf("08006", "could not connect to Postgres at %s: %s", h.address, lastCause(err)), err}
}

// lastCause drops what pgx puts around a cause: the role, and every attempt but the last.
func lastCause(err error) string {
	if errors.Is(err, context.DeadlineExceeded) {
		return "timeout expired"
	}
	if failure, wrapped := errors.AsType[*pgconn.ConnectError](err); wrapped {
		err = failure.Unwrap()
		if attempts, joined := err.(interface{ Unwrap() []error }); joined {
			all := attempts.Unwrap()
			err = cmp.Or(errors.Unwrap(all[len(all)-1]), err)
		}
	}
	return strings.TrimPrefix(err.Error(), "ValidateConnect failed: ")
}
