package proxy

import (
	"errors"
	"math"
	"time"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/proxy/internal/netloop"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/proxy/internal/session"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/wire"
)

// host is a client as its session sees it. The client's lock is held in every method.
type host client

func (h *host) Acquire(want session.Want) *session.Backend {
	c := (*client)(h)
	wanted := pool.Want{Fresh: want.Fresh}
	h.profile = want.Client
	if want.Client != nil {
		wanted.Last, wanted.Tag, wanted.Filter = want.Client.Last != nil, want.Client.Settings, h
	}
	if c.reader != nil {
		return c.acquireForReading(wanted)
	}
	return c.acquireFromSource(wanted)
}

func (c *client) acquireFromSource(wanted pool.Want) *session.Backend {
	for {
		place := c.source.Acquire(&c.place, wanted, &c.grants)
		if place == nil {
			return nil
		}
		if b := place.Conn.(*backend); c.bind(b) {
			return b.state
		}
	}
}

// Accepts runs under the pool's lock, and without the client's while that waits.
func (h *host) Accepts(conn pool.Conn) bool { return conn.(*backend).state.Suits(h.profile) }

// Granted ends a wait that Acquire began.
func (c *client) Granted(place *pool.Backend, err error) {
	c.mu.Lock()
	defer c.unlock()
	switch {
	case c.stage >= finished: // only after an internal error
		if place != nil {
			place.Conn.(*backend).release(session.Reuse, c)
		}
	case errors.Is(err, errPassOver):
		c.attachOn(nil)
	case err != nil:
		c.session.AcquireFailed(err, pool.IsPermanent(err))
	case c.bind(place.Conn.(*backend)):
		c.session.Attach(c.backend.state)
	default:
		c.session.Attach(nil)
	}
}

// bind makes b the client's, or closes it if it has died meanwhile.
func (c *client) bind(b *backend) bool {
	if !b.setOwner(c) {
		b.release(session.Discard, c)
		return false
	}
	c.backend = b
	if c.reader != nil {
		c.countRead(b)
	}
	return true
}

func (h *host) StopWaiting() bool {
	if h.reader == nil || h.reader.wait == nil {
		return h.pool.Withdraw(&h.place)
	}
	withdrawn := h.cluster.Upstream.Standbys().Withdraw(h.reader.wait)
	if withdrawn {
		h.reader.wait = nil
	}
	return withdrawn
}

func (h *host) Exhausted() bool { return h.source.Exhausted() }

func (h *host) Contended() bool { return h.source.Contended() }

func (h *host) Release(fate session.Fate) {
	b := h.backend
	h.backend = nil
	b.pause(false)
	b.owner.Store(nil)
	b.release(fate, (*client)(h))
}

func (h *host) Flush() bool {
	(*client)(h).flushClient()
	return h.socket.Backlog() == 0 && !h.broken
}

func (h *host) Welcome() (uint32, []byte) {
	h.stage = serving
	(*client)(h).stopTimer()
	if h.keepsBackend && h.backend != nil {
		h.key.processID = h.backend.conn.ProcessID
	}
	return h.key.processID, h.key.secret
}

func (h *host) Announce(what session.Announcement) {
	switch what {
	case session.HiddenListen:
		h.cluster.logHiddenListen(h.database)
	default:
		h.announced |= 1 << what
	}
}

func (c *cluster) logHiddenListen(database string) {
	c.log.Warn("a backend listens because of a LISTEN that pgherald could not see, in a trigger for instance; no client gets those notifications",
		"database", database)
}

func (h *host) Disconnect(reason session.Reason, err error) {
	c := (*client)(h)
	c.flushClient()
	c.stopTimer()
	h.stage = disconnected
	if err == nil && h.socket.Backlog() == 0 {
		h.socket.Close()
	} else {
		h.socket.Shutdown(linger)
	}
	h.server.disconnected(reason, err, &h.identity)
}

func (h *host) AwaitCatalog() {
	c := (*client)(h)
	h.pool.database.catalog.Await(func() { c.do(c.session.CatalogRead) })
}

func (h *host) AwaitTypes() {
	c := (*client)(h)
	h.pool.database.catalog.AwaitTypes(func() { c.do(c.session.CatalogRead) })
}

func (h *host) Signal(processID uint32, signal wire.Signal) {
	c := (*client)(h)
	h.server.background.Go(func() {
		role, found := c.server.SignalAnywhere(c.server.life, c.cluster.Name, processID, signal)
		c.do(func() { c.session.Signalled(role, found) })
	})
}

func (h *host) WakeAfter(delay time.Duration) {
	h.alarmDue = time.Now().Add(delay)
	if c := (*client)(h); h.alarm == nil {
		h.alarm = time.AfterFunc(delay, func() { c.do(h.wakeIfDue) })
	} else {
		h.alarm.Reset(delay)
	}
}

// wakeIfDue ignores an alarm that went off just before it was set again.
func (h *host) wakeIfDue() {
	if !time.Now().Before(h.alarmDue) {
		h.session.Wake()
	}
}

func (h *host) Finished() { h.stage = finished }

func (h *host) Subscribe() channels.Feed {
	c := (*client)(h)
	h.subscriber = h.cluster.Notifications.Subscribe(h.database, c.advance)
	c.nameSubscriber()
	return feed{h.subscriber, c}
}

// feed is a subscriber as a session sees it.
type feed struct {
	*fanout.Subscriber
	client *client
}

func (f feed) passed(err error) { f.client.do(func() { f.client.session.FeedPassed(err) }) }

func (f feed) joined(err error) {
	f.client.do(func() {
		f.client.noteNotified()
		f.client.session.FeedPassed(err)
	})
}

func (f feed) Listen(channels []string) {
	if len(channels) == 0 {
		f.Barrier(f.passed)
	} else {
		f.Subscriber.Listen(channels, f.joined)
	}
}

func (f feed) Read(dst []byte, limit int) ([]byte, error) {
	if limit != math.MaxInt && f.client.cluster.buffers.IsScarce() { // a handover needs all
		limit = min(limit, netloop.ScarceRead)
	}
	before := len(dst)
	dst, loss := f.Subscriber.Read(dst, limit)
	if len(dst) > before || loss != nil {
		f.client.noteNotified()
	}
	return dst, lossError(loss)
}

func (f feed) Loss() error { return lossError(f.Subscriber.Loss()) }

func (f feed) SetStall(stall channels.Stall) {
	f.SetStalled([...]fanout.Stall{channels.Flowing: fanout.Flowing, channels.SocketFull: fanout.SocketFull, channels.Busy: fanout.InTransaction}[stall])
}

func lossError(loss *fanout.Loss) error {
	if loss == nil {
		return nil
	}
	return loss.Err()
}
