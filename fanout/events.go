package fanout

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"maps"
	"math"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"

	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/token"
)

const (
	// requestTimeout is for a handshake and a request's head, and for the pause between two requests.
	requestTimeout = 10 * time.Second
	// maxRequestHead holds a token, a cursor and the most channels, each escaped.
	maxRequestHead = 64 << 10
	// spareConnections are accepted beyond the most streams, so that a refusal can be told.
	spareConnections = 1000
)

// EventsAccess says who may open a stream.
type EventsAccess struct {
	Tokens *token.Verifier
	// Origins are the sites that may ask, as browsers name them, or "*". A request without an origin may always.
	Origins []string
}

// EventsOptions configure an Events.
type EventsOptions struct {
	// Access is asked at each request.
	Access func() EventsAccess
	// TLS, if set, also allows HTTP/2.
	TLS *tls.Config
	// MaxStreams is 20,000 by default.
	MaxStreams int
	// MaxSockets, if set, is how many file descriptors the port may take. It lowers MaxStreams to fit.
	MaxSockets int
	// Page, if set, is served at /.
	Page http.Handler
}

// Events serves published messages to browsers, as server-sent events.
type Events struct {
	router  *Router
	options EventsOptions
	whyFull string          // ends the refusal of a stream beyond MaxStreams
	ctx     context.Context // ends when Run does

	mu      sync.Mutex
	stats   EventsStats
	streams sync.WaitGroup // and their pumps; a stream is added under mu, while ctx lives

	resumes atomic.Uint64
	spares  atomic.Int32 // goroutines that wait at toSpare
	toSpare chan *eventStream
}

// EventsStats are the state of an Events, and its counters since it was made.
type EventsStats struct {
	Streams  int
	Resumes  uint64            // streams that began with a cursor
	Resets   map[string]uint64 // by reason
	Refusals map[int]uint64    // by HTTP status
}

// NewEvents returns an Events that does nothing until Run is called.
func NewEvents(router *Router, options EventsOptions) *Events {
	options.MaxStreams = cmp.Or(options.MaxStreams, 20000)
	options.MaxSockets = min(cmp.Or(options.MaxSockets, math.MaxInt), options.MaxStreams+spareConnections)
	full := "which is its events_max_streams"
	fitting := options.MaxSockets - min(spareConnections, options.MaxSockets/10)
	if fitting < options.MaxStreams {
		options.MaxStreams, full = fitting, "which is all that its limit on open files allows"
		router.log.Warn("the limit on open files allows fewer streams than events_max_streams; raise it with ulimit -n or LimitNOFILE",
			"streams", fitting)
	}
	return &Events{router: router, options: options, whyFull: full, toSpare: make(chan *eventStream), stats: EventsStats{
		Resets:   map[string]uint64{published.Pruned: 0, published.Rewound: 0, published.Unknown: 0},
		Refusals: map[int]uint64{http.StatusBadRequest: 0, http.StatusUnauthorized: 0, http.StatusForbidden: 0, http.StatusServiceUnavailable: 0},
	}}
}

// Run serves until ctx ends, and closes the socket. It may be called once.
func (e *Events) Run(ctx context.Context, socket net.Listener) error {
	var stop context.CancelFunc
	e.ctx, stop = context.WithCancel(ctx)
	routes := http.NewServeMux()
	routes.HandleFunc("/events", e.serve)
	if e.options.Page != nil {
		routes.Handle("GET /{$}", e.options.Page)
	}
	server := &http.Server{
		Handler: routes, TLSConfig: e.options.TLS,
		ReadHeaderTimeout: requestTimeout, IdleTimeout: requestTimeout, MaxHeaderBytes: maxRequestHead,
		ErrorLog: slog.NewLogLogger(e.router.log.Handler(), slog.LevelDebug), // Anyone can fail a handshake.
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	socket = netutil.LimitListener(socket, e.options.MaxSockets)
	var err error
	if e.options.TLS != nil {
		err = server.ServeTLS(socket, "", "")
	} else {
		err = server.Serve(socket)
	}
	e.mu.Lock()
	stop()
	e.mu.Unlock()
	_ = server.Close() // Serve's error is the one that counts.
	e.streams.Wait()
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// Stats may be called at any time.
func (e *Events) Stats() EventsStats {
	e.mu.Lock()
	defer e.mu.Unlock()
	return EventsStats{e.stats.Streams, e.resumes.Load(), maps.Clone(e.stats.Resets), maps.Clone(e.stats.Refusals)}
}

// enter counts a stream, which must leave.
func (e *Events) enter() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() != nil {
		return errors.New("the server is shutting down")
	}
	if e.stats.Streams >= e.options.MaxStreams {
		return refuse(http.StatusServiceUnavailable, "this server already has %d streams, %s", e.stats.Streams, e.whyFull)
	}
	e.stats.Streams++
	e.streams.Add(1)
	return nil
}

func (e *Events) leave() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Streams--
	e.streams.Done()
}

func (e *Events) countReset(reason string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Resets[reason]++
}

func (e *Events) countRefusal(status int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Refusals[status]++
}
