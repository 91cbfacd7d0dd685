// Package upstream opens connections to the Postgres behind the proxy.
//
// One DSN names the hosts, how to reach them, and the service role. A service
// connection is an ordinary pgconn connection as that role. A backend, from
// [Server.Connect], logs in as a client's role with the [Secret] that the
// client's own login gave, and is returned as a bare socket of which nothing
// has been read beyond ReadyForQuery. Of the DSN it takes only the route and
// the security settings: neither the password nor run-time parameters.
//
// With one host, that host is used whatever it is. With several, the primary is
// looked for at the first connection, and again whenever it cannot be reached or
// turns out to be a standby; the connection that noticed is then tried once more.
// Every failure holds a *pgconn.PgError: Postgres's refusal, or 08006 with the cause.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

// defaultConnectTimeout bounds a login to one host if the DSN has no connect_timeout.
const defaultConnectTimeout = 10 * time.Second

// Server is a Postgres server, or a primary and its standbys. It holds no connection.
type Server struct {
	config *pgx.ConnConfig
	hosts  []*host

	primary   atomic.Pointer[host]   // where connections go; the first host until a search has succeeded
	found     atomic.Bool            // a search has succeeded
	searching chan struct{}          // held by the one search in progress
	searched  atomic.Pointer[search] // the last search that ended
}

// host is one entry of the DSN's host list.
type host struct {
	address string
	// routes are indexes into the list that routesOf returns: one, or two for sslmode allow and prefer.
	routes []int
}

// New parses dsn as libpq would, environment included. It does not connect.
func New(dsn string) (*Server, error) {
	config, err := parseDSN(dsn)
	if err != nil {
		return nil, fmt.Errorf("invalid upstream DSN: %w", err)
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, defaultConnectTimeout)
	config.Database = cmp.Or(config.Database, config.User)
	if _, named := config.RuntimeParams["application_name"]; !named {
		config.RuntimeParams["application_name"] = "pgherald"
	}
	s := &Server{config: config, searching: make(chan struct{}, 1)}
	for i, route := range routesOf(&config.Config) {
		_, address := pgconn.NetworkAddress(route.Host, route.Port)
		if len(s.hosts) == 0 || s.hosts[len(s.hosts)-1].address != address {
			s.hosts = append(s.hosts, &host{address: address})
		}
		last := s.hosts[len(s.hosts)-1]
		last.routes = append(last.routes, i)
	}
	s.primary.Store(s.hosts[0])
	if len(s.hosts) > 1 {
		config.ValidateConnect = requirePrimary(config.ValidateConnect)
	}
	return s, nil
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
func (s *Server) configFor(routes ...int) *pgx.ConnConfig {
	config := s.config.Copy()
	all := routesOf(&config.Config)
	first := all[routes[0]]
	config.Host, config.Port, config.TLSConfig, config.Fallbacks = first.Host, first.Port, first.TLSConfig, nil
	for _, route := range routes[1:] {
		config.Fallbacks = append(config.Fallbacks, all[route])
	}
	return config
}

// Primary is the address to which connections go at present.
func (s *Server) Primary() string { return s.primary.Load().address }

// ServiceRole is the DSN's role.
func (s *Server) ServiceRole() string { return s.config.User }

// ServiceDatabase is the DSN's database.
func (s *Server) ServiceDatabase() string { return s.config.Database }

// ServiceSecret is the DSN's password, if it has one.
func (s *Server) ServiceSecret() Secret { return Password(s.config.Password) }

// ServiceConfig returns a configuration of the caller's own, for the service
// role in database ("" is the DSN's). It finds the primary by itself, so it can be kept.
func (s *Server) ServiceConfig(database string) *pgx.ConnConfig {
	var routes []int
	for _, h := range s.primaryFirst() {
		routes = append(routes, h.routes...)
	}
	config := s.configFor(routes...)
	config.Database = cmp.Or(database, config.Database)
	return config
}

// ConnectService connects to database ("" is the DSN's) as the service role.
func (s *Server) ConnectService(ctx context.Context, database string) (conn *pgconn.PgConn, err error) {
	err = s.onPrimary(ctx, func(h *host) (err error) {
		conn, err = s.connectService(ctx, h, database)
		return err
	})
	return conn, err
}

func (s *Server) connectService(ctx context.Context, h *host, database string) (*pgconn.PgConn, error) {
	config := s.configFor(h.routes...)
	config.Database = cmp.Or(database, config.Database)
	conn, err := pgconn.ConnectConfig(ctx, &config.Config)
	return conn, h.explain(err)
}

// unavailable is a failure that is not Postgres's refusal. The client is sent
// the PgError; errors.Is still finds the cause.
type unavailable struct {
	report *pgconn.PgError
	cause  error
}

func (u *unavailable) Error() string   { return u.report.Message }
func (u *unavailable) Unwrap() []error { return []error{u.report, u.cause} }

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
	return err.Error()
}
