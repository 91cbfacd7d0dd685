package proxy

import (
	"runtime/debug"
	"sync"
	"time"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/proxy/internal/netloop"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/proxy/internal/session"
	sessionbackend "github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/wire"
)

const (
	// highWater is the backlog of one socket at which the other is no longer read.
	highWater = 256 << 10
	// floodWater is the backlog at which a client is no longer read, since the proxy's own replies must be piling up.
	floodWater = 2 << 20
	// linger is how long a closed client has to take its last bytes.
	linger = 10 * time.Second
	// hangUpGrace is how long a query may outlive its client if the session holds locks.
	hangUpGrace = time.Second
)

// stage is how far a client's life has come.
type stage uint8

const (
	loggingIn stage = iota
	serving
	disconnected // its session may still be giving back a backend
	finished
	forgotten
)

// client connects a session to its sockets, its pool and its subscriber.
type client struct {
	identity
	server       *Server
	pool         *rolePool
	socket       *netloop.Socket
	keepsBackend bool
	idleLimit    time.Duration

	place pool.Client
	// profile is what it asks of a backend. It does not change while the pool may read it.
	profile *sessionbackend.Client

	mu                sync.Mutex // guards the rest, but for key.slot and key.secret, which never change
	source            *pool.Pool // where it last asked for a backend: its pool, or a branch of that
	reader            *reader    // nil unless it reads from standbys
	key               key
	stage             stage
	session           *session.Session
	backend           *backend
	subscriber        *fanout.Subscriber // the latest, for abandon
	broken            bool               // a write has failed
	paused            bool
	queries, notifies uint64
	buffered, kept    int    // as the cluster has been told
	subscriberName    string // the application_name that the subscriber has been told
	activity          clientActivity
	// timer is the login's timeout, and later the one for staying idle beyond idleUntil.
	timer     *time.Timer
	idleUntil time.Time
	alarm     *time.Timer // the session's
	alarmDue  time.Time
	// grants are backends that go to other clients once this one is unlocked.
	grants pool.Grants
	// announced holds a bit for each session.Announcement that has yet to be acted on.
	announced uint8
}

// do runs one event of the session.
func (c *client) do(event func()) {
	c.mu.Lock()
	defer c.unlock()
	if c.stage < finished {
		event()
	}
}

// hear runs an event whose output waits for the socket's Respond.
func (c *client) hear(event func()) {
	c.mu.Lock()
	defer func() {
		if fault := recover(); fault != nil {
			c.abandon(fault)
		}
		c.mu.Unlock()
	}()
	if c.stage < finished {
		event()
	}
}

func (c *client) respond() {
	c.mu.Lock()
	defer c.unlock()
}

// unlock writes what the session has produced. It must be deferred, so that a fault in one session ends only that one.
func (c *client) unlock() {
	if fault := recover(); fault != nil {
		c.abandon(fault)
	}
	if c.stage < finished {
		if c.flush(); c.broken && c.stage < disconnected {
			c.session.Close(session.ClientLeft, nil)
			c.flush()
		}
		c.regulate()
		c.noteActivity()
	}
	pending, announced, gone := c.grants, c.announced, c.stage == finished
	c.grants, c.announced = pool.Grants{}, 0
	if gone {
		c.account(0, 0)
		c.stage = forgotten
	}
	c.mu.Unlock()

	pending.Deliver()
	if announced&(1<<session.DatabaseWanted) != 0 {
		c.cluster.retireUnusedPools()
	}
	if gone {
		c.pool.LeaveLane(&c.place)
		c.pool.Leave()
		c.server.forget(true, c.key.slot, &c.identity)
	}
}

func (c *client) abandon(fault any) {
	c.server.log.Error("internal error", "panic", fault, "stack", string(debug.Stack()))
	h := (*host)(c)
	if c.stage < disconnected {
		c.session.Out.Reset()
		h.Disconnect(internalError, nil)
	}
	if c.backend != nil {
		h.Release(session.Abort)
	}
	if c.subscriber != nil {
		c.subscriber.Close()
	}
	h.StopWaiting()
	c.stage = max(c.stage, finished)
}

func (c *client) flush() {
	if b := c.backend; b != nil && b.state.Out.Len() > 0 {
		_ = b.socket.Write(b.state.Out.Bytes()) // its reader reports the end, with Postgres's last words
		b.state.Out.Clear()
	}
	if !c.session.Withholds() {
		c.flushClient()
	}
}

func (c *client) flushClient() {
	s, counters := c.session, &c.pool.database.counters
	if size := s.Out.Len(); size > 0 && c.stage < disconnected {
		c.broken = c.socket.Write(s.Out.Bytes()) != nil
		counters.sent.Add(uint64(size))
	}
	s.Out.Reset()
	if s.Counts != (session.Counts{}) && (s.Counts.Transactions > 0 || s.Backend() == nil) {
		c.queries, c.notifies = c.queries+uint64(s.Counts.Queries), c.notifies+uint64(s.Counts.Notifies)
		counters.queries.Add(uint64(s.Counts.Queries))
		counters.transactions.Add(uint64(s.Counts.Transactions))
		if more := s.Counts; more.Answered|more.SettingsApplied|more.ReadBacks != 0 {
			counters.answered.Add(uint64(more.Answered))
			counters.settingsApplied.Add(uint64(more.SettingsApplied))
			counters.readBacks.Add(uint64(more.ReadBacks))
		}
		s.Counts = session.Counts{}
	}
}

// regulate stops reading from whichever side is ahead of the other.
func (c *client) regulate() {
	backlog, b := c.socket.Backlog(), c.backend
	buffered, kept := c.session.Memory()
	c.account(buffered+c.socket.Buffered(), kept)
	high, flood := highWater, floodWater
	if backlog > 0 && c.cluster.buffers.IsScarce() {
		high, flood = 0, netloop.ScarceRead
	}
	if b != nil {
		b.pause(backlog > high && c.stage < disconnected)
	}
	if c.stage >= disconnected {
		return
	}
	if pause := c.session.Saturated() || backlog > flood || b != nil && b.socket.Backlog() > highWater; pause != c.paused {
		c.paused = pause
		c.socket.Pause(pause)
	}
	if c.stage == serving {
		c.watchIdleness()
	}
}

// idleTimeout returns how long the client may stay as it is, or 0.
func (c *client) idleTimeout() (limit time.Duration, inTransaction bool) {
	if c.idleLimit > 0 && c.session.IdleInTransaction() {
		return c.idleLimit, true
	}
	return c.session.IdleSessionTimeout(), false
}

func (c *client) watchIdleness() {
	limit, _ := c.idleTimeout()
	switch {
	case limit == 0:
		c.idleUntil = time.Time{}
	case c.idleUntil.IsZero():
		if c.idleUntil = time.Now().Add(limit); c.timer == nil {
			c.timer = time.AfterFunc(limit, func() { c.do(c.endIdleness) })
		} else {
			c.timer.Reset(limit)
		}
	}
}

func (c *client) endIdleness() {
	switch _, inTransaction := c.idleTimeout(); {
	case c.idleUntil.IsZero() || time.Now().Before(c.idleUntil):
	case inTransaction:
		c.session.Close(idleInTransaction, wire.Errorf("25P03", "terminating connection due to idle-in-transaction timeout"))
	default:
		c.session.Close(idleSession, wire.Errorf("57P05", "terminating connection due to idle-session timeout"))
	}
}

func (c *client) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
		c.timer = nil
	}
}

func (c *client) start(deadline time.Time) {
	c.do(func() {
		if c.session.Advance(); c.stage != loggingIn {
			return
		}
		c.timer = time.AfterFunc(time.Until(deadline), func() {
			c.do(func() {
				if c.stage == loggingIn {
					c.session.Close(session.LoginFailed, wire.Errorf("57014", "canceling login due to timeout: no backend was free to check the settings"))
				}
			})
		})
	})
}

func (c *client) close(reason session.Reason, err error) {
	c.do(func() { c.session.Close(reason, err) })
}

// clientEvents is a client as its socket sees it.
type clientEvents client

func (e *clientEvents) Received(data []byte) {
	c := (*client)(e)
	c.pool.database.counters.received.Add(uint64(len(data)))
	c.hear(func() {
		c.idleUntil = time.Time{}
		c.session.FromClient(data)
	})
}

func (e *clientEvents) Respond() { (*client)(e).respond() }

func (e *clientEvents) Drained() { (*client)(e).advance() }

func (e *clientEvents) Ended(error) {
	c := (*client)(e)
	c.do(func() {
		if c.session.ClientEnded(); c.stage >= disconnected {
			return
		}
		// Postgres lets a query run on until it writes. That would keep others waiting for the session's locks.
		time.AfterFunc(hangUpGrace, func() {
			c.do(func() {
				if c.session.MayHoldLocks() {
					c.session.Close(session.ClientLeft, nil)
				}
			})
		})
	})
}

func (c *client) advance() { c.do(c.session.Advance) }
