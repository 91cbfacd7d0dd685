package scheduler

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// The schema's common.sql lists the advisory locks.
const (
	leaderLock   = "(1885825124, 2)"
	gateLock     = "(1885825124, 3)"
	presenceLock = "(1885825124, 4)"
	reporterLock = "(1885825124, 7)"
)

const (
	electEvery  = time.Second
	tickAtMost  = 10 * time.Millisecond // timers closer together than this share a tick
	pruneEvery  = 5 * time.Second
	pruneRest   = 50 * time.Millisecond // between the batches of a large prune
	stepTimeout = 30 * time.Second

	crowdSize   = 8 // reports within crowdWindow that open the gate
	crowdWindow = 200 * time.Millisecond
	openFor     = time.Second
	lookEvery   = 4 * time.Millisecond  // the most that an open gate adds to a job's start
	tickIfOpen  = 50 * time.Millisecond // nobody announces timers then

	// DefaultRemind is how often a queue with ready jobs is rung again. No enqueue needs
	// that; a job does that a claim skipped because a transaction, since rolled back, had locked it.
	DefaultRemind = time.Second
)

// ErrInTheWay means that a statement, such as DROP DATABASE, waits for the database's sessions to end.
var ErrInTheWay = errors.New("another session needs the database to itself")

var errNoAccess = errors.New("the schema pgherald is out of date, or this role may not call pgherald._sequence: " +
	"run pgherald migrate --grant ROLE")

var errTurnOver = errors.New("another database needs the connection")

// Connector opens a connection that gives its notifications to the handler.
type Connector func(context.Context, pgconn.NotificationHandler) (*pgx.Conn, error)

// Scheduler serves one database.
type Scheduler struct {
	backend atomic.Int64 // the process id of its latest session

	Connect Connector
	Remind  time.Duration // see DefaultRemind
	Yield   bool          // return ErrInTheWay, in time for that statement to succeed
	// Poll, if set, is how often to look for work in place of a LISTEN, behind a pooler that would give that to others.
	Poll time.Duration

	makeWay func() bool // may be nil; true ends Run once the work that is due is done
	active  atomic.Bool
}

// Active reports whether this scheduler is the one that does the work.
func (s *Scheduler) Active() bool { return s.active.Load() }

type gate int

const (
	shut gate = iota
	open
	shutting
)

// session is a scheduler's time on one connection. Its notification handler runs inside its own calls.
type session struct {
	*Scheduler
	conn    *pgx.Conn
	standIn bool

	mayHaveStaged bool // messages may be waiting for the sequencer

	gate    gate
	present bool // holds the presence lock, without which nobody is silent
	crowd   int
	crowdAt time.Time

	tickedAt                                   time.Time
	tickAt, pruneAt, remindAt, checkAt, shutAt time.Time
}

// Run works on one connection until it fails or ctx ends. It always returns an error.
func (s *Scheduler) Run(ctx context.Context) error {
	c := &session{Scheduler: s}
	var err error
	if c.conn, err = s.Connect(ctx, c.notified); err != nil {
		return err
	}
	defer Close(c.conn)
	defer s.active.Store(false)

	if err := c.checkAccess(ctx); err != nil {
		return err
	}
	var backend int64
	if err := c.step(ctx, "SELECT pg_backend_pid()", &backend); err != nil {
		return err
	}
	c.standIn = backend != int64(c.conn.PgConn().PID())
	if s.Yield && !c.standIn { // only a Supervisor's yields, and only a Supervisor reports
		s.backend.Store(backend)
		if err := c.step(ctx, "SELECT pg_advisory_lock_shared"+reporterLock); err != nil {
			return err
		}
	}
	if c.standIn && s.Poll == 0 {
		if err := c.exec(ctx, "LISTEN pgherald_scheduler; LISTEN "+stagedChannel); err != nil {
			return err
		}
	}
	for began := time.Now(); ; {
		if err := c.check(ctx); err != nil {
			return err
		}
		if s.Active() {
			err = c.work(ctx)
		}
		switch {
		case err != nil:
		case s.makeWay != nil && c.caughtUp(began) && s.makeWay():
			err = errTurnOver
		case s.Active():
			err = c.rest(ctx)
		default:
			err = c.wait(ctx, time.Now().Add(electEvery))
		}
		if err != nil {
			return err
		}
	}
}

// caughtUp reports whether nothing is left over from the last steps. A backlog counts only for a second, so that others get their turn.
func (c *session) caughtUp(began time.Time) bool {
	if !c.Active() || time.Since(began) > electEvery {
		return true
	}
	return !c.mayHaveStaged && time.Until(c.tickAt) > tickIfOpen/2 && time.Until(c.pruneAt) > pruneRest
}

// check decides, once a second, whether this session is to do the work.
func (c *session) check(ctx context.Context) error {
	if time.Now().Before(c.checkAt) {
		return nil
	}
	c.checkAt = time.Now().Add(electEvery)
	if c.Yield {
		// DROP, RENAME and use as a template lock the database, then wait five seconds for it to empty.
		var wanted bool
		err := c.step(ctx, `SELECT EXISTS (SELECT FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_database d ON d.oid = l.objid
			WHERE l.locktype = 'object' AND l.classid = d.tableoid AND d.datname = current_database()
			  AND l.mode IN ('AccessExclusiveLock', 'ShareLock'))`, &wanted)
		if err != nil {
			return err
		}
		if wanted {
			return ErrInTheWay
		}
	}
	was := c.Active()
	if was && !c.standIn {
		return nil
	}
	elect := "SELECT pg_try_advisory_lock" + leaderLock
	if c.standIn {
		elect = "SELECT pg_try_advisory_xact_lock_shared" + leaderLock
	}
	var elected bool
	if err := c.step(ctx, elect, &elected); err != nil {
		return err
	}
	if elected && !was {
		if err := c.takeOver(ctx); err != nil {
			return err
		}
	}
	c.active.Store(elected)
	return nil
}

func (c *session) takeOver(ctx context.Context) error {
	if !c.standIn {
		c.gate = shutting
		// A leader that hangs or is cut off must lose its locks, or enqueuers would stay silent.
		// pgherald.leader lets subscribers believe this session's notifications; see the schema's cursors.sql.
		err := c.exec(ctx, `SET idle_session_timeout = '10s'; SET idle_in_transaction_session_timeout = '10s';
			SET pgherald.leader = on; LISTEN pgherald_scheduler; LISTEN `+stagedChannel)
		if err != nil {
			return err
		}
	}
	c.remindAt, c.mayHaveStaged = time.Now().Add(c.Remind), true
	return c.step(ctx, "SELECT pgherald._ring_all()")
}

// work does every step that is due.
func (c *session) work(ctx context.Context) error {
	look := c.gate != shut
	if err := c.moveGate(ctx); err != nil {
		return err
	}
	if err := c.sequence(ctx, look); err != nil {
		return err
	}
	now := time.Now()
	if look {
		c.tickBy(c.tickedAt.Add(tickIfOpen))
	}
	if !now.Before(c.tickAt) {
		// A notification that arrives during the tick brings tickAt forward again.
		c.tickedAt, c.tickAt = now, now.Add(time.Hour)
		var seconds float64
		if err := c.step(ctx, "SELECT extract(epoch FROM pgherald._tick())::float8", &seconds); err != nil {
			return err
		}
		c.tickBy(time.Now().Add(time.Duration(seconds * float64(time.Second))))
	}
	if look || !now.Before(c.remindAt) {
		began := time.Now()
		if err := c.step(ctx, "SELECT pgherald._ring_ready()"); err != nil {
			return err
		}
		// With thousands of queues, reminders keep to a small share of the time.
		c.remindAt = began.Add(min(max(c.Remind, 20*time.Since(began)), 5*c.Remind))
	}
	if now.Before(c.pruneAt) {
		return nil
	}
	var more bool
	err := c.step(ctx, "SELECT pgherald._prune()", &more)
	c.pruneAt = time.Now().Add(pruneEvery)
	if more {
		c.pruneAt = time.Now().Add(pruneRest)
	}
	return err
}

// moveGate makes the gate's next transition, if one is due.
func (c *session) moveGate(ctx context.Context) error {
	crowded := c.present && c.crowd >= crowdSize
	switch {
	case c.gate != open && crowded:
		wasShut := c.gate == shut
		c.gate, c.shutAt = open, time.Now().Add(openFor)
		if wasShut {
			return c.step(ctx, "SELECT pg_advisory_unlock"+gateLock)
		}
	case c.gate == shutting, c.gate == open && !time.Now().Before(c.shutAt):
		c.gate, c.crowd = shutting, 0
		var held bool
		if err := c.step(ctx, "SELECT pgherald._shut_gate()", &held); err != nil || !held {
			return err
		}
		c.gate = shut
	case c.gate == shut && !c.present && !c.standIn:
		// Whoever shares this lock also shares the gate, so it is free now.
		return c.step(ctx, "SELECT pg_try_advisory_lock"+presenceLock, &c.present)
	}
	return nil
}

// rest returns when a step may be due.
func (c *session) rest(ctx context.Context) error {
	until := c.checkAt
	for _, at := range []time.Time{c.tickAt, c.pruneAt, c.remindAt} {
		if at.Before(until) {
			until = at
		}
	}
	if c.gate == shutting {
		return nil // it waits in Postgres
	}
	if c.mayHaveStaged {
		return nil
	}
	if c.gate == open {
		until = time.Now().Add(lookEvery)
	}
	if c.standIn && c.Poll > 0 {
		return c.poll(ctx, until)
	}
	return c.wait(ctx, until)
}

// poll waits, and then assumes whatever a notification could have said.
func (c *session) poll(ctx context.Context, until time.Time) error {
	sleep(ctx, min(time.Until(until), c.Poll))
	c.mayHaveStaged = true
	c.tickBy(time.Now())
	return ctx.Err()
}

func (c *session) notified(_ *pgconn.PgConn, n *pgconn.Notification) {
	if n.Channel == stagedChannel {
		c.mayHaveStaged = true
		return
	}
	now := time.Now()
	if n.Payload != "crowded" {
		c.tickBy(now)
		return
	}
	if now.Sub(c.crowdAt) > crowdWindow {
		c.crowd, c.crowdAt = 0, now
	}
	c.crowd++
}

func (c *session) tickBy(at time.Time) {
	if earliest := c.tickedAt.Add(tickAtMost); at.Before(earliest) {
		at = earliest
	}
	if at.Before(c.tickAt) {
		c.tickAt = at
	}
}

func (c *session) wait(ctx context.Context, until time.Time) error { return Await(ctx, c.conn, until) }

func (c *session) exec(ctx context.Context, sql string) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	_, err := c.conn.Exec(ctx, sql)
	return err
}

func (c *session) step(ctx context.Context, sql string, result ...any) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return Transact(ctx, c.conn, func(batch *pgx.Batch) {
		if query := batch.Queue(sql); len(result) > 0 {
			query.QueryRow(func(row pgx.Row) error { return row.Scan(result...) })
		}
	})
}
