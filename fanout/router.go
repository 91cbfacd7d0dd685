package fanout

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/listener"
)

// databaseLinger is how long a database outlives its last subscriber, so that a
// client that comes and goes does not cost a connection each time.
const databaseLinger = time.Second

// Source says where the notifications of a database come from.
type Source func(database string) listener.Dialer

// Postgres is the Source that listens on connections from connect.
func Postgres(connect func(ctx context.Context, database string) (*pgconn.PgConn, error)) Source {
	return func(database string) listener.Dialer { return listener.Postgres(connect, database) }
}

// Options configure a Router. A zero field takes its default.
type Options struct {
	// MaxSubscriberBytes bounds the notifications queued for a subscriber that is stalled, and reads nothing for a second. Default 8 MiB.
	MaxSubscriberBytes int
	// MaxTotalBytes bounds the memory of all queues; what they share counts once.
	// Pages of history count too, and may take a quarter. Default 256 MiB.
	MaxTotalBytes int
	// Databases may be nil.
	Databases *Databases
	// Log gets a line for each loss. Default slog.Default().
	Log *slog.Logger
}

// Router delivers the notifications of any number of databases to subscribers.
type Router struct {
	source Source
	reach  *Databases // may be nil

	conversions *published.History // converts text, and reads no history

	history  *published.History
	log      *slog.Logger
	sweepers *sweepers
	wasteful chan struct{} // signals that there is much garbage

	maxSubscriberBytes, maxTotalBytes atomic.Int64
	totalBytes                        atomic.Int64
	garbage                           atomic.Int64 // bytes that have left the queues since the last collection
	counters                          counters
	recent                            recentLosses
	shedding                          sync.Mutex // taken before mu

	ctx     context.Context // ends when Run does
	stop    context.CancelFunc
	running sync.WaitGroup

	mu        sync.Mutex // taken before a database's
	databases map[string]*database
}

// New returns a Router, which delivers once Run is called.
func New(source Source, options Options) *Router {
	r := &Router{
		source: source, reach: options.Databases, log: cmp.Or(options.Log, slog.Default()),
		sweepers: newSweepers(), wasteful: make(chan struct{}, 1), databases: map[string]*database{},
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.history = published.NewHistory(published.HistoryOptions{
		Connect: func(database string) *pgx.ConnConfig { return r.reach.ConnectHistory(database) },
		Limit:   func() int64 { return r.maxTotalBytes.Load() / historyShare },
		Account: func(change int64) { r.totalBytes.Add(change) },
	})
	r.conversions = published.NewHistory(published.HistoryOptions{
		Connect: func(database string) *pgx.ConnConfig { return r.reach.Connect(database) },
	})
	r.SetLimits(options.MaxSubscriberBytes, options.MaxTotalBytes)
	return r
}

// SetLimits changes the two bounds of Options.
func (r *Router) SetLimits(maxSubscriberBytes, maxTotalBytes int) {
	r.maxSubscriberBytes.Store(int64(cmp.Or(maxSubscriberBytes, 8<<20)))
	r.maxTotalBytes.Store(int64(cmp.Or(maxTotalBytes, 256<<20)))
}

// Run delivers until ctx ends, closes the connections to the source and returns nil.
func (r *Router) Run(ctx context.Context) error {
	var collector sync.WaitGroup
	defer collector.Wait()
	collector.Go(func() { r.collect(ctx) })
	r.sweepers.run(ctx)
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	r.history.Close()
	r.conversions.Close()
	r.running.Wait()
	return nil
}

// Subscribe returns a Subscriber without channels, which must be closed. It does no I/O.
//
// The Router calls wake, with none of its locks held, when the queue has become
// non-empty or a loss was recorded. Wake must not block. It is not called again
// for new notifications until a Read has emptied the queue. It may find nothing
// to read, run beside another call of itself, or come just after Close.
func (r *Router) Subscribe(database string, wake func()) *Subscriber {
	r.mu.Lock()
	defer r.mu.Unlock()
	db := r.databases[database]
	if db == nil {
		db = r.open(database)
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	db.subscribers++
	return &Subscriber{db: db, wake: wake, armed: true}
}

// Reconnect replaces every connection to the source, for when the primary has
// moved. Subscribers are told of the gap.
func (r *Router) Reconnect() {
	for _, db := range r.allDatabases() {
		db.listener.Reconnect()
	}
}

func (r *Router) allDatabases() []*database {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.databases))
}

// open needs r.mu.
func (r *Router) open(name string) *database {
	ctx, stop := context.WithCancel(r.ctx)
	db := &database{
		router: r, name: name, stop: stop, hurry: make(chan struct{}, 1),
		channels: map[string]*channel{}, cursors: map[membership]*cursor{},
	}
	db.listener = listener.New(r.source(name), db)
	r.databases[name] = db
	if ctx.Err() == nil {
		r.running.Go(func() { db.listener.Run(ctx) })
	} else {
		db.listener.Run(ctx) // Returns at once, and makes every call fail.
	}
	return db
}

func (r *Router) closeIfUnused(db *database) {
	r.mu.Lock()
	defer r.mu.Unlock()
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.subscribers == 0 && r.databases[db.name] == db {
		delete(r.databases, db.name)
		db.stop()
	}
}
