package proxy

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/proxy/internal/netloop"
	"github.com/pgherald/pgherald/proxy/internal/session"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/wire"
)

// The reasons for a disconnect that are not a session's own.
const (
	shutdown          session.Reason = "shutdown"
	tooManyClients    session.Reason = "too_many_clients"
	idleInTransaction session.Reason = "idle_in_transaction_timeout"
	idleSession       session.Reason = "idle_session_timeout"
	internalError     session.Reason = "internal_error"
)

var errShutdown = wire.Errorf("57P01", "terminating connection because pgherald is shutting down")

// tendInterval is how often pools look at their idle backends.
const tendInterval = time.Second

// Options are fixed for a server's life. Only this module can make a Cluster: other programs call Open.
type Options struct {
	// Clusters has at least one. The first serves the admin console's logins, and the databases that Settings.ClusterOf does not name.
	Clusters []Cluster
	Log      *slog.Logger
	// Console serves an authenticated client of the database "pgherald". It gets
	// the connection after AuthenticationOk and owns it until it returns.
	Console func(ctx context.Context, conn net.Conn, user string)
	// ForwardCancel gets the keys of cancel requests that belong to no client here.
	ForwardCancel func(ctx context.Context, key []byte)
	// Blind switches the SQL scanner and the catalog off, for the tests which show that isolation rests on neither.
	Blind bool
}

// Server is the pooler. Its methods are safe for concurrent use.
type Server struct {
	options  Options
	log      *slog.Logger
	settings atomic.Pointer[Settings]
	sockets  *netloop.Group
	clusters []*cluster
	texts    prepared.Texts

	descriptors *sockets.Descriptors
	// parts run for as long as Run does, if Open has made them.
	parts []func(context.Context) error

	// life ends with Run. accepting ends before it, when the server drains.
	life, accepting    context.Context
	end, stopAccepting context.CancelFunc
	// connections counts accepted connections, and accept loops, until they are done with.
	connections sync.WaitGroup
	background  sync.WaitGroup
	drained     chan struct{}

	// steering keeps two changes of the pools' settings from overtaking each other.
	steering sync.Mutex
	disabled sync.Map // of databases

	mu          sync.Mutex // guards the rest
	accepted    int        // connections, logged in or not
	clients     map[uint32]*client
	tunnels     map[uint32]*tunnel
	paused      map[string]bool // by database; "" for all, unless one is false
	disconnects sync.Map        // session.Reason to *atomic.Uint64
}

// New returns a server that does nothing until Run.
func New(options Options, settings Settings) (*Server, error) {
	if len(options.Clusters) == 0 {
		return nil, errors.New("proxy: a cluster is required")
	}
	s := &Server{
		options: options, log: cmp.Or(options.Log, slog.Default()), drained: make(chan struct{}),
		clients: map[uint32]*client{}, tunnels: map[uint32]*tunnel{}, paused: map[string]bool{},
	}
	s.descriptors = sockets.NewDescriptors(s.log)
	s.life, s.end = context.WithCancel(context.Background())
	s.accepting, s.stopAccepting = context.WithCancel(s.life)
	for _, parts := range options.Clusters {
		if err := s.addCluster(parts); err != nil {
			s.end()
			return nil, err
		}
	}
	return s, s.Reload(settings)
}

// Run serves the listeners until ctx ends, which closes every client at once,
// or until Drain has finished. It closes the listeners, and can be called once.
func (s *Server) Run(ctx context.Context, listeners ...net.Listener) (err error) {
	defer s.background.Wait()
	defer s.end()
	for _, c := range s.clusters {
		s.background.Go(c.relieveShortages)
	}
	for _, part := range s.parts {
		s.background.Go(func() { _ = part(s.life) }) // none ends before its context does
	}
	// Half of the processors are left to TLS handshakes, the fan-out and the collector.
	if s.sockets, err = netloop.NewGroup(max(1, runtime.GOMAXPROCS(0)/2)); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, s.end)()
	for _, listener := range listeners {
		s.connections.Go(func() { s.accept(listener) })
	}
	s.background.Go(func() {
		<-s.accepting.Done()
		for _, listener := range listeners {
			_ = listener.Close() // nothing is left to do about a failure
		}
		s.connections.Wait()
		close(s.drained)
	})

	s.followStandbys()
	ticker := time.NewTicker(tendInterval)
	defer ticker.Stop()
	for ended := s.life.Done(); ; {
		select {
		case <-ticker.C:
			s.tend()
		case <-ended:
			ended = nil
		case <-s.drained:
			s.closePools()
			return nil
		}
		if ended == nil { // again at each tick, for those whose backend does not answer
			for _, c := range s.allClients() {
				c.close(shutdown, errShutdown)
			}
		}
	}
}

func (s *Server) closePools() {
	s.end()
	var closing sync.WaitGroup
	for _, c := range s.clusters {
		closing.Go(c.pools.Close)
	}
	closing.Wait()
	s.tend()
	s.sockets.Close()
}

// Reload applies new settings. After an error the old ones stay.
func (s *Server) Reload(settings Settings) error {
	complete, err := settings.withDefaults()
	if err != nil {
		return err
	}
	if err := s.checkClusters(complete); err != nil {
		return err
	}
	defer s.applyBudget()
	s.steering.Lock()
	defer s.steering.Unlock()
	s.settings.Store(complete)
	for _, c := range s.clusters {
		c.buffers.limit.Store(int64(complete.MaxBuffered / len(s.clusters)))
	}
	for _, p := range s.poolsOf("") {
		own := complete.of(p.alias, p.user)
		p.reading.staleness.Store(int64(complete.Readers[p.alias]))
		p.Configure(own)
		p.shared.Strict.Store(own.Isolation == strictIsolation)
	}
	return nil
}

func (s *Server) allClients() []*client {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.clients))
}

// disconnected logs and counts the end of a connection.
func (s *Server) disconnected(reason session.Reason, err error, who *identity) {
	counter, found := s.disconnects.Load(reason)
	if !found {
		counter, _ = s.disconnects.LoadOrStore(reason, new(atomic.Uint64))
	}
	counter.(*atomic.Uint64).Add(1)
	level := slog.LevelWarn
	if reason == session.ClientLeft || reason == shutdown {
		if level = slog.LevelDebug; s.settings.Load().LogDisconnections {
			level = slog.LevelInfo
		}
	}
	if s.log.Enabled(s.life, level) {
		s.log.Log(s.life, level, "client disconnected", "reason", reason, "database", who.alias, "user", who.user, "address", who.remote, "error", err)
	}
}
