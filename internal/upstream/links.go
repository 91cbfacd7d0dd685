package upstream

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

// ErrMoved is why a connection to a former primary was cut.
var ErrMoved = wire.Errorf("08006", "terminating connection because the primary has moved")

// Budget bounds the connections that no pool counts.
type Budget interface {
	// Reserve waits for room for one.
	Reserve(ctx context.Context) (release func(), err error)
	// MakeRoom closes an idle connection, if there is one, since Postgres has no slot left.
	MakeRoom()
}

type noBudget struct{}

func (noBudget) Reserve(context.Context) (func(), error) { return func() {}, nil }
func (noBudget) MakeRoom()                               {}

// SetBudget must be called before the first connection. The one that Watch keeps is outside it.
func (s *Server) SetBudget(budget Budget) { s.budget = budget }

// links are the open connections, so that those to a former primary can be cut.
type links struct {
	mu        sync.Mutex // guards the rest, and the fields of each link
	all       map[*link]struct{}
	lastLogin time.Time
	latest    arrival
}

func (ls *links) loggedInSince(moment time.Time) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.lastLogin.After(moment)
}

type link struct {
	links    *links
	address  string
	dialled  time.Time
	loggedIn time.Time // zero until then
	standby  bool
	started  string // of its server, if it has been identified
	cut      func()
	release  func() // its place in the budget, or nil
	wasCut   atomic.Bool
}

func (ls *links) add(address string, cut func()) *link {
	l := &link{links: ls, address: address, dialled: time.Now(), cut: cut}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.all[l] = struct{}{}
	return l
}

func (l *link) change(change func()) {
	l.links.mu.Lock()
	defer l.links.mu.Unlock()
	change()
}

func (l *link) noteLogin(inHotStandby string) {
	l.change(func() {
		l.loggedIn, l.standby = time.Now(), inHotStandby == "on"
		l.links.lastLogin = l.loggedIn
	})
}

func (l *link) reserve(ctx context.Context, budget Budget) error {
	release, err := budget.Reserve(ctx)
	if err != nil {
		return wire.Errorf("53300", "pgherald has no room for another connection to Postgres: max_server_connections is reached")
	}
	l.change(func() {
		if _, open := l.links.all[l]; open {
			l.release, release = release, nil
		}
	})
	if release != nil {
		release()
	}
	return nil
}

// onCut replaces what cuts the connection.
func (l *link) onCut(cut func()) {
	var late bool
	if l.change(func() { l.cut, late = cut, l.wasCut.Load() }); late {
		cut()
	}
}

func (l *link) remove() {
	var release func()
	if l.change(func() {
		delete(l.links.all, l)
		release, l.release = l.release, nil
	}); release != nil {
		release()
	}
}

// cutIf cuts the connections for which misplaced, which may change them, is true.
func (ls *links) cutIf(misplaced func(*link) bool) {
	var cuts []func()
	ls.mu.Lock()
	for l := range ls.all {
		if misplaced(l) && !l.wasCut.Swap(true) {
			cuts = append(cuts, l.cut)
		}
	}
	ls.mu.Unlock()
	for _, cut := range cuts {
		cut()
	}
}

// serviceSocket is what pgx gets for a socket.
type serviceSocket struct {
	net.Conn
	link *link
}

func (c *serviceSocket) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, c.explain(err)
}

func (c *serviceSocket) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, c.explain(err)
}

func (c *serviceSocket) explain(err error) error {
	if err != nil && c.link.wasCut.Load() {
		return ErrMoved
	}
	return err
}

func (c *serviceSocket) Close() error {
	defer c.link.remove()
	return c.Conn.Close()
}

func linkOf(conn net.Conn) *link {
	if secured, isTLS := conn.(interface{ NetConn() net.Conn }); isTLS {
		conn = secured.NetConn()
	}
	if socket, ours := conn.(*serviceSocket); ours {
		return socket.link
	}
	return nil // the caller has replaced DialFunc
}

// supervise makes the connections of a configuration of t's count against the
// budget, and follow the primary and a reload, for however long the configuration is kept.
func (s *Server) supervise(t *target, config *pgconn.Config) {
	if len(t.hosts) > 1 {
		config.LookupFunc = leaveToDialer // so that dial can tell the hosts apart
	}
	dial := config.DialFunc
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		now := s.target.Load()
		primary := now.primary.Load()
		named := primary.address
		switch {
		case !now.hasHostsOf(t):
			network, address = primary.network, primary.address
		case len(t.hosts) > 1 && address != primary.address && slices.ContainsFunc(t.hosts, func(h *host) bool { return h.address == address }):
			if named = address; s.Health().Err == nil {
				return nil, ErrMoved // it may hang, or believe that it is still the primary
			}
		}
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		socket := &serviceSocket{Conn: conn}
		socket.link = s.links.add(named, func() { _ = conn.Close() })
		return socket, nil
	}
	// A cancel request passes through DialFunc, but not through this.
	config.AfterNetConnect = func(ctx context.Context, config *pgconn.Config, conn net.Conn) (net.Conn, error) {
		if now := s.target.Load().config; config.User == t.config.User && config.Password == t.config.Password && now != t.config {
			config.User, config.Password = now.User, now.Password // pgx.ConnectConfig has made a copy
		}
		if s.password.load().command != "" && config.User == s.ServiceRole() {
			password, err := s.password.get(ctx, config.Password)
			if err != nil {
				return conn, err
			}
			config.Password = password
		}
		if l := linkOf(conn); l != nil {
			return conn, l.reserve(ctx, s.budget)
		}
		return conn, nil
	}
	config.AfterConnect = func(_ context.Context, conn *pgconn.PgConn) error {
		if l := linkOf(conn.Conn()); l != nil {
			l.noteLogin(conn.ParameterStatus("in_hot_standby"))
		}
		return nil
	}
	keepOpen := config.OnPgError
	config.OnPgError = func(conn *pgconn.PgConn, err *pgconn.PgError) bool {
		switch {
		case conn.PID() != 0: // it has logged in
		case err.Code == "53300":
			s.budget.MakeRoom()
		case s.password.noteRefusal(err): // the next login runs the command
		case err.Code == "28P01":
			s.nudge() // so that Health tells of it
		}
		return keepOpen(conn, err)
	}
}

// leaveToDialer resolves nothing: the dialer tries all addresses of a name by itself.
func leaveToDialer(_ context.Context, name string) ([]string, error) { return []string{name}, nil }
