package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/jobtrust"
)

const (
	connectTimeout = 10 * time.Second
	maxDatabases   = 10_000

	// A database without the schema is visited again after probeFirst, then ever more rarely.
	probeFirst    = 500 * time.Millisecond
	probeHomeLast = 2 * time.Second
	probeLast     = 10 * time.Second
	// A dropped database is often made again, and the proxy does not report a name twice while its pool lasts.
	forgetAfter = time.Hour
	// A fault is news again once the scheduler has worked for so long.
	recoveredAfter = time.Minute
)

var errNoSchema = errors.New("no job schema")

// Supervisor runs a scheduler for each database that has the schema.
type Supervisor struct {
	config func(database string) *pgx.ConnConfig
	home   string
	log    *slog.Logger
	added  chan *database // never full: it holds maxDatabases
	turns  turns

	mu        sync.Mutex
	databases map[string]*database

	catalog cached[map[string]bool]
	stats   cached[[]Stats]
}

type database struct {
	name      string
	scheduler Scheduler
	installed bool // under Supervisor.mu
}

// NewSupervisor takes the service role's configuration for a database, where "" is the one to serve from the start.
func NewSupervisor(config func(database string) *pgx.ConnConfig, log *slog.Logger) *Supervisor {
	s := &Supervisor{config: config, log: log, added: make(chan *database, maxDatabases), databases: map[string]*database{}}
	s.turns.limit = func() int { return maxDatabases }
	home := config("")
	if s.home = home.Database; s.home == "" {
		s.home = home.User
	}
	s.Use(s.home)
	return s
}

// LimitConnections has the schedulers take turns if there are more than limit returns. Call it before Run.
func (s *Supervisor) LimitConnections(limit func() int) { s.turns.limit = limit }

// Use adds a database to those that are watched. It does not block.
func (s *Supervisor) Use(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.databases[name] != nil {
		return
	}
	if len(s.databases) == maxDatabases {
		s.log.Error("too many databases: this one gets no job scheduler", "database", name, "limit", maxDatabases)
		return
	}
	d := &database{name: name}
	s.databases[name] = d
	s.added <- d
}

// Run returns nil once ctx has ended and every scheduler has stopped.
func (s *Supervisor) Run(ctx context.Context) error {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	for {
		select {
		case d := <-s.added:
			watchers.Go(func() { s.watch(ctx, d) })
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *Supervisor) watch(ctx context.Context, d *database) {
	log := s.log.With("database", d.name)
	probe, probeLimit := probeFirst, probeLast
	if d.name == s.home {
		probeLimit = probeHomeLast
	}
	var connected time.Time
	started, reported := false, map[string]bool{}
	d.scheduler.Remind, d.scheduler.Yield, d.scheduler.makeWay = DefaultRemind, true, s.turns.wanted
	d.scheduler.Connect = func(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
		conn, err := s.connectIfInstalled(ctx, d, notified)
		if err == nil {
			if connected = time.Now(); !started {
				log.Info("job scheduler started")
			}
			started = true
		}
		return conn, err
	}
	for s.turns.take(ctx) {
		connected = time.Time{}
		err := d.scheduler.Run(ctx)
		s.turns.give()
		if !connected.IsZero() && time.Since(connected) > 2*electEvery {
			if probe = probeFirst; time.Since(connected) > recoveredAfter {
				clear(reported)
			}
		}
		var refusal *pgconn.PgError
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, errTurnOver):
			probe = turnRest
			clear(reported)
		case errors.Is(err, errNoSchema):
			started = false
			clear(reported)
		case errors.Is(err, ErrInTheWay):
			started = false
			log.Info("job scheduler steps aside", "reason", err)
		case errors.As(err, &refusal) && refusal.Code == "3D000" && d.name != s.home:
			s.setInstalled(d, false)
			if !s.awaitDatabase(ctx, d) {
				return
			}
			probe, started = probeFirst, false
		case !reported[kindOf(err)]:
			reported[kindOf(err)] = true
			log.Warn("job scheduler cannot run, and will keep trying", "error", err)
		}
		if !sleep(ctx, probe) {
			return
		}
		probe = min(2*probe, probeLimit)
	}
}

// kindOf leaves out what differs each time that one fault is met, such as a port number.
func kindOf(err error) (sqlstate string) {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return refusal.Code
	}
	return ""
}

func (s *Supervisor) connectIfInstalled(ctx context.Context, d *database, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := s.connect(ctx, d.name, notified)
	if refusal, refused := errors.AsType[jobtrust.Refusal](err); refused {
		installed := refusal.Code != jobtrust.NoSchemaCode
		s.setInstalled(d, installed) // Stats then gives the refusal to the consoles
		if !installed {
			return nil, errNoSchema
		}
		return nil, refusal
	}
	if err != nil {
		return nil, err
	}
	var installed bool
	err = conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
		WHERE n.nspname = 'pgherald' AND p.proname = '_tick' AND p.prosecdef)`).Scan(&installed)
	if err == nil {
		if s.setInstalled(d, installed); installed {
			return conn, nil
		}
		err = errNoSchema
	}
	Close(conn)
	return nil, err
}

func (s *Supervisor) connect(ctx context.Context, name string, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	config := s.config(name).Copy()
	config.OnNotification = notified
	config.RuntimeParams["application_name"] = "pgherald scheduler"
	config.RuntimeParams["search_path"] = "pg_catalog, pg_temp" // the database's owner can set another default
	return pgx.ConnectConfig(ctx, config)
}

func (s *Supervisor) setInstalled(d *database, installed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d.installed = installed
}

// awaitDatabase reports whether a dropped database is back, and forgets it otherwise.
// It reads the catalogue, since each failed connection would put FATAL in Postgres's log.
func (s *Supervisor) awaitDatabase(ctx context.Context, d *database) bool {
	for began := time.Now(); time.Since(began) < forgetAfter; {
		if !sleep(ctx, probeHomeLast) {
			return false
		}
		if names, err := s.catalog.get(ctx, probeHomeLast, s.listDatabases); err != nil || names[d.name] {
			return true
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.databases, d.name)
	return false
}

func (s *Supervisor) listDatabases(ctx context.Context) (map[string]bool, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := s.connect(ctx, s.home, nil)
	if err != nil {
		return nil, err
	}
	defer Close(conn)
	rows, _ := conn.Query(ctx, "SELECT datname::text FROM pg_database") // rows carries the error
	names := map[string]bool{}
	var name string
	_, err = pgx.ForEachRow(rows, []any{&name}, func() error {
		names[name] = true
		return nil
	})
	return names, err
}

// cached lets callers share one recent answer. The zero value is ready to use.
type cached[T any] struct {
	init sync.Once
	turn chan struct{} // a lock that a waiter can give up on

	at    time.Time
	value T
	err   error
}

func (c *cached[T]) get(ctx context.Context, maxAge time.Duration, load func(context.Context) (T, error)) (T, error) {
	c.init.Do(func() { c.turn = make(chan struct{}, 1) })
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
	if time.Since(c.at) > maxAge {
		if c.value, c.err = load(ctx); ctx.Err() == nil {
			c.at = time.Now()
		}
	}
	return c.value, c.err
}
