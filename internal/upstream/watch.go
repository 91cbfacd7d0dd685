package upstream

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// watchInterval is the pause between two of Watch's checks.
	watchInterval = time.Second
	// checkTimeout is how long a server may be silent before another is looked for.
	checkTimeout = 3 * time.Second
	// retryInterval is the pause after a failure to find any.
	retryInterval = 250 * time.Millisecond
	// redialInterval is how often the address is tried again, in case it has been switched.
	redialInterval = 3 * time.Second
)

// SlotsSQL is an expression for Health.Slots.
const SlotsSQL = `pg_catalog.current_setting('max_connections')::int - pg_catalog.current_setting('superuser_reserved_connections')::int
	- coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0)`

const checkSQL = `SELECT ` + StartedSQL + `, pg_catalog.pg_is_in_recovery(),
	pg_catalog.pg_notification_queue_usage(), ` + SlotsSQL + `, ` + rolesHashSQL

// checkWithPositionSQL is checkSQL while standbys are followed. Not every service that speaks Postgres has these functions.
const checkWithPositionSQL = checkSQL + `, CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN ` + insertedSQL + ` END,
	CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN ` + timelineSQL + ` END`

// Health is the outcome of Watch's latest check.
type Health struct {
	Err        error   // nil if Postgres answered, and the service role can log in
	QueueUsage float64 // the share of its notification queue that is in use
	// Slots is how many connections Postgres takes from ordinary roles, as last seen; 0 until then.
	Slots int

	rolesHash string
	position  [][]byte // the answers to insertedSQL and timelineSQL, if they were asked
}

// Health does no I/O.
func (s *Server) Health() Health {
	if latest := s.health.Load(); latest != nil {
		return *latest
	}
	return Health{Err: errors.New("no answer from Postgres yet")}
}

// nudge has Watch connect anew.
func (s *Server) nudge() { signal(s.nudged) }

// sighting is a server as a check found it.
type sighting struct {
	address, started string
	standby          bool
}

type watcher struct {
	*Server
	changed func(event string)
	known   sighting
	// lost is when the known server was first in doubt. What logged in before then reached that server.
	lost time.Time
}

// Watch follows the primary on one service connection until ctx ends, and then
// returns nil. When another server has taken its place, it cuts every connection
// to the old one. It calls changed, with a line for the log, whenever backends that are left should be replaced.
func (s *Server) Watch(ctx context.Context, changed func(event string)) error {
	w := &watcher{Server: s, changed: changed}
	for ctx.Err() == nil {
		if err := w.visit(ctx); err != nil && ctx.Err() == nil {
			s.health.Store(&Health{Err: err, Slots: s.Health().Slots})
			if !hostFailed(err) {
				pause(ctx, watchInterval) // each refusal is a line in the log of Postgres
			}
		}
		pause(ctx, retryInterval)
	}
	return nil
}

// visit finds the server and checks it, until that fails or there is a reason to look again.
func (w *watcher) visit(ctx context.Context) error {
	ctx, leave := context.WithCancel(ctx)
	left := make(chan struct{})
	go func() {
		defer close(left)
		select {
		case <-w.nudged:
			leave()
		case <-ctx.Done():
		}
	}()
	defer func() { leave(); <-left }()

	err := w.follow(ctx, w.target.Load())
	if ctx.Err() != nil {
		w.doubt(time.Now())
		return nil
	}
	return err
}

func (w *watcher) follow(ctx context.Context, t *target) error {
	if err := t.findPrimary(ctx, t.searched.Load()); err != nil {
		return err
	}
	h, dialled := t.primary.Load(), time.Now()
	conn, err := t.connectPlain(ctx, h)
	if err != nil {
		return err
	}
	defer closeService(conn)
	for redialled := dialled; ; {
		began := time.Now()
		seen, health, err := t.check(ctx, conn, h, w.standbys.followed.Load() && len(t.hosts) > 1)
		if err != nil {
			w.doubt(began)
			t.searched.Store(nil) // nobody is to wait for this host before all have been asked
			return err
		}
		w.known.address = cmp.Or(w.known.address, t.first.Load().address)
		w.notice(seen, dialled)
		w.health.Store(&health)
		if len(health.position) == 2 {
			w.standbys.overhear(seen.started, began, health.position[0], health.position[1])
		}
		w.noteRoles(ctx, conn, health.rolesHash, began)
		if last := t.searched.Load(); last != nil && last.err == nil && last.standby != seen.standby {
			t.searched.CompareAndSwap(last, &search{began: last.began, standby: seen.standby})
		}
		// While the old primary still answers as one, only new connections can reach another server.
		suspect := seen.standby && !t.choosy() || !seen.standby && w.links.loggedInSince(redialled)
		if suspect && time.Since(redialled) > redialInterval {
			if redialled = time.Now(); t.leadsToAnotherPrimary(ctx, h, seen) {
				if !seen.standby {
					w.doubt(time.Now()) // nothing tells which of the two a connection has reached
				}
				return nil
			}
		}
		// This returns early if Postgres closes the connection, and the next check says so.
		idle, stop := context.WithTimeout(ctx, watchInterval)
		_ = conn.WaitForNotification(idle)
		if stop(); ctx.Err() != nil {
			return nil
		}
	}
}

func (w *watcher) doubt(since time.Time) {
	if w.lost.IsZero() {
		w.lost = since
	}
}

// notice acts on a check that has succeeded, on a connection that was dialled at that time.
func (w *watcher) notice(seen sighting, dialled time.Time) {
	was, lost := w.known, w.lost
	w.known, w.lost = seen, time.Time{}
	if !seen.standby {
		w.links.noteArrival(arrival{seen.started, dialled})
	}
	same := was.started == seen.started
	switch {
	case was == seen || was.started == "" && was.address == seen.address:
	case same && was.address != seen.address:
		w.changed("Postgres has a new address")
	case same:
		w.links.cutIf(func(l *link) bool { l.standby = false; return false })
		w.changed("the standby has been promoted")
	case was.address != seen.address:
		w.generation.Add(1)
		w.links.cutIf(func(l *link) bool { return l.address != seen.address })
		w.changed("the primary has moved")
	default:
		// What has reached the new server stays, or a listener that was quick to come back would be closed twice.
		w.generation.Add(1)
		w.links.cutIf(func(l *link) bool {
			if l.started == seen.started {
				return false
			}
			if l.loggedIn.IsZero() {
				return l.dialled.Before(dialled)
			}
			return l.address != seen.address || l.loggedIn.Before(lost) || l.standby != seen.standby
		})
		w.changed("Postgres has restarted, or its address leads to another server")
	}
}

func (t *target) check(ctx context.Context, conn *pgconn.PgConn, h *host, withPosition bool) (seen sighting, health Health, err error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	sql := checkSQL
	if withPosition {
		sql = checkWithPositionSQL
	}
	result := conn.ExecParams(ctx, sql, nil, nil, nil, nil).Read()
	if err = result.Err; err == nil && t.choosy() {
		if err = t.config.ValidateConnect(ctx, conn); errors.As(err, new(*pgconn.NotPreferredError)) {
			err = nil
		}
	}
	if err == nil && (len(result.Rows) != 1 || len(result.Rows[0]) < 5) {
		err = errors.New("unexpected answer to the health check")
	}
	if err != nil {
		return seen, health, h.explain(err)
	}
	row := result.Rows[0]
	health.QueueUsage, _ = strconv.ParseFloat(string(row[2]), 64)
	health.Slots, _ = strconv.Atoi(string(row[3]))
	health.rolesHash, health.position = string(row[4]), row[5:]
	return sighting{address: h.address, started: string(row[0]), standby: string(row[1]) == "t"}, health, nil
}

func (t *target) leadsToAnotherPrimary(ctx context.Context, h *host, known sighting) bool {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	conn, err := t.connectPlain(ctx, h)
	if err != nil {
		return false
	}
	defer closeService(conn)
	seen, _, err := t.check(ctx, conn, h, false)
	return err == nil && !seen.standby && seen != known
}

func pause(ctx context.Context, length time.Duration) {
	select {
	case <-time.After(length):
	case <-ctx.Done():
	}
}
