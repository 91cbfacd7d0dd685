package fanout

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/notification"
)

// Stall says why a subscriber is not being read.
type Stall uint8

const (
	// Flowing means that only the consumer's own work delays Read. Options.MaxSubscriberBytes does not apply.
	Flowing Stall = iota
	// SocketFull means that the client's socket refuses bytes.
	SocketFull
	// InTransaction means that the client is in a transaction or a query.
	InTransaction
)

// Subscriber is one client's channels and its queue of notifications.
//
// Its methods are safe from any goroutine and from inside callbacks. They never
// block, and never call a callback before they return.
type Subscriber struct {
	db     *database
	wake   func()
	queued atomic.Bool // a call of wake is on its way

	bytesRead  atomic.Int64 // tells a sweeper how much work a wake was
	nextInLine *Subscriber  // guarded by the sweepers' lock

	// All below is guarded by db.mu.
	peer        Peer
	armed       bool // the next notification calls wake
	closed      bool
	inGap       bool // it was told of a gap, and not yet of its end
	stall       Stall
	queue       queue
	behindIndex int
	cursors     []*cursor
	losses      []*Loss
	owner       owner
	pastOwners  []owner   // those that still apply to something queued
	stuckSince  time.Time // when its queue was found past its bound, unless it has read since
}

// Listen adds channels, or none if it fails; those that s has are unaffected.
// They are active from the place in the stream at which done is called, as for
// Barrier. An Unlisten before then cancels the channels that it names.
func (s *Subscriber) Listen(channels []string, done func(error)) {
	db := s.db
	for _, name := range channels {
		if err := notification.CheckChannel(name); err != nil {
			s.Barrier(func(error) { done(err) })
			return
		}
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	var names []string
	var wanted []*cursor
	for _, name := range channels {
		c := db.cursor(s, name)
		if s.closed || c != nil && c.active {
			continue
		}
		if c == nil {
			c = db.addCursor(s, name)
		}
		c.requests++
		names, wanted = append(names, name), append(wanted, c)
	}
	db.listener.Listen(names, func(err error) {
		s.activate(wanted, err == nil)
		done(err)
	})
}

// activate ends a call to Listen, which if granted took a reference for each cursor.
func (s *Subscriber) activate(wanted []*cursor, granted bool) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	var spare []string
	for _, c := range wanted {
		c.requests--
		switch settled := c.removed || c.active; {
		case granted && settled:
			spare = append(spare, c.channel.name)
		case granted:
			c.active, s.inGap = true, s.inGap && s.db.inGap
			c.catchUp()
		case !settled && c.requests == 0:
			s.db.removeCursor(c)
		}
	}
	s.db.listener.Unlisten(spare)
}

// Barrier calls done once, with no lock of the Router held, when every
// notification committed before the call is queued. No later one is queued until
// done returns. If the source is down or dead, it fails within 15 s with an error
// that holds a *pgconn.PgError.
func (s *Subscriber) Barrier(done func(error)) {
	s.db.listener.Listen(nil, done)
	signal(s.db.hurry)
}

// Unlisten drops channels at once, and their notifications from the queue.
func (s *Subscriber) Unlisten(channels []string) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	s.unlisten(channels)
}

func (s *Subscriber) unlisten(channels []string) {
	var released []string
	for _, name := range channels {
		if c := s.db.cursor(s, name); c != nil {
			if c.active {
				released = append(released, name)
			}
			s.db.removeCursor(c)
		}
	}
	s.db.listener.Unlisten(released)
}

// SetOwn makes the notifications queued from now on whose sender is backend
// carry client instead. (0, 0) ends that.
func (s *Subscriber) SetOwn(backend, client uint32) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	if s.owner.backend == backend && s.owner.client == client {
		return
	}
	if s.owner.backend != 0 && s.queue.holdsSince(s.owner.from) {
		s.owner.until = s.db.sequence
		s.pastOwners = append(s.pastOwners, s.owner)
	}
	s.owner = owner{from: s.db.sequence, backend: backend, client: client}
}

// Read appends whole NotificationResponse frames to dst until it has appended
// limit bytes or more, and at least one frame if there is any. It stops at the
// place of a loss and returns that, once. The subscriber stays subscribed.
func (s *Subscriber) Read(dst []byte, limit int) ([]byte, *Loss) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	end := uint64(math.MaxUint64)
	if len(s.losses) > 0 {
		end = s.losses[0].sequence
	}
	start := len(dst)
	dst, count := s.take(dst, start+min(max(limit, 1), math.MaxInt-start), end)
	if count > 0 {
		s.db.router.counters.delivered.Add(count)
		s.bytesRead.Add(int64(len(dst) - start))
		s.stuckSince = time.Time{}
	}
	if len(s.losses) == 0 || len(s.queue) > 0 && s.queue[0].next.sequence < end {
		return dst, nil
	}
	loss := s.losses[0]
	s.losses = s.losses[1:]
	if len(s.losses) > 0 {
		s.db.router.sweepers.add(s.appendIfUnqueued(nil)) // One wake may have stood for several losses.
	}
	return dst, loss
}

// Loss returns the first loss that Read has yet to return, or nil.
func (s *Subscriber) Loss() *Loss {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	if len(s.losses) == 0 {
		return nil
	}
	return s.losses[0]
}

// Lag returns the bytes that are queued.
func (s *Subscriber) Lag() int {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	return int(s.queue.size().bytes)
}

func (s *Subscriber) channelCount() int {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	return len(s.cursors)
}

// SetStalled says why s is not being read, which decides whether its own bound applies.
func (s *Subscriber) SetStalled(stall Stall) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	s.stall = stall
}

// Close drops the channels and the queue. Calls under way still get their done.
func (s *Subscriber) Close() {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	if s.closed {
		return
	}
	names := make([]string, len(s.cursors))
	for i, c := range s.cursors {
		names[i] = c.channel.name
	}
	s.unlisten(names)
	s.closed, s.losses = true, nil
	s.db.leave()
}
