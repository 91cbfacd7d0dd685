package fanout

import (
	"context"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/listener"
)

// inlineWakes is how many subscribers the source's goroutine wakes by itself, if their
// channels are small. So few cost less than the hand-over to a sweeper.
const inlineWakes = 8

// A sweep of largeAudience sockets takes some twenty times senderHeadStart.
const (
	largeAudience   = 2500
	senderHeadStart = time.Millisecond
)

// database is the listener.Handler of one database's stream.
type database struct {
	router   *Router
	name     string
	listener *listener.Listener
	stop     context.CancelFunc
	hurry    chan struct{} // signals that someone waits for a barrier

	// These belong to the source's goroutine.
	prompt     []*Subscriber // the next Flush wakes them itself
	woken      []*Subscriber // on their way to a line
	needsSweep bool          // a line has grown since the last Flush

	// mu guards what follows, and every channel, cursor and Subscriber of the
	// database. It is taken before the listener's lock.
	mu          sync.Mutex
	sequence    uint64 // of the next notification
	channels    map[string]*channel
	cursors     map[membership]*cursor
	subscribers int
	behind      []*Subscriber // those whose queue is not empty
	closer      *time.Timer
	unaudited   int64       // bytes since the last audit
	auditor     *time.Timer // runs while a queue is past its bound
	inGap       bool
}

type membership struct {
	subscriber *Subscriber
	channel    *channel
}

// Notification queues a frame for the subscribers of its channel.
func (db *database) Notification(frame []byte) {
	db.router.counters.received.Add(1)
	name := notification.Channel(frame)
	db.mu.Lock()
	ch := db.channels[string(name)]
	if ch != nil && len(ch.caughtUp) >= largeAudience {
		db.mu.Unlock()
		db.letSenderFinish()
		db.mu.Lock()
		ch = db.channels[string(name)]
	}
	if ch != nil {
		db.publish(ch, frame)
	}
	due := db.auditDue(len(frame))
	db.mu.Unlock()
	if due {
		db.enforce()
	}
}

// letSenderFinish sleeps before a long sweep. Postgres signals listeners before
// it answers the commit, and on a machine with few cores that answer would wait
// for one: with 15,000 listeners on two, this halves NOTIFY's round trip.
func (db *database) letSenderFinish() {
	db.Flush()
	select {
	case <-time.After(senderHeadStart):
	case <-db.hurry:
	}
}

// publish visits only the cursors that had caught up, each of which will cost a
// write to a socket. One that is behind finds the entry by itself.
func (db *database) publish(ch *channel, frame []byte) {
	if ch.head == nil && len(ch.caughtUp) == 0 {
		return
	}
	added := ch.append(frame, db.sequence)
	db.sequence++
	db.router.totalBytes.Add(added.cost())
	added.cursors = len(ch.caughtUp)
	list := &db.woken
	// The whole audience counts, or the few who keep up with a flood would take the place of a small channel.
	if len(db.prompt)+ch.cursors <= inlineWakes {
		list = &db.prompt
	}
	for _, c := range ch.caughtUp {
		s := c.subscriber
		c.next = added
		s.enqueue(c)
		if s.armed {
			s.armed = false
			*list = s.appendIfUnqueued(*list)
		}
	}
	clear(ch.caughtUp)
	ch.caughtUp = ch.caughtUp[:0]
	db.lineUp(&ch.line)
}

// lineUp moves the woken subscribers to a line of the sweepers.
func (db *database) lineUp(l *line) {
	if len(db.woken) == 0 {
		return
	}
	db.router.sweepers.join(l, db.woken)
	clear(db.woken)
	db.woken = db.woken[:0]
	db.needsSweep = true
}

// Flush wakes the subscribers that have got something since the last.
func (db *database) Flush() {
	for _, s := range db.prompt {
		s.sweep()
	}
	clear(db.prompt)
	db.prompt = db.prompt[:0]
	if db.needsSweep {
		db.needsSweep = false
		db.router.sweepers.start()
	}
}

// Gap records a loss for every subscriber that listens.
func (db *database) Gap(cause error) {
	loss := lossOfSource(cause)
	told := db.tell(loss, func(s *Subscriber) bool { return !s.inGap })
	if told > 0 {
		db.router.recent.add(RecentLoss{Time: time.Now(), Reason: loss.Reason, Database: db.name, Listeners: told})
	}
	db.router.log.Warn("notifications lost", "reason", loss.Reason, "database", db.name, "subscribers", told, "error", cause)
}

// Restored tells those who stayed through a gap that they can now catch up.
func (db *database) Restored() {
	told := db.tell(Loss{Reason: reasonRestored}, func(s *Subscriber) bool { return s.inGap })
	db.router.log.Info("notifications flow again", "database", db.name, "subscribers", told)
}

// tell records loss for the listening subscribers to whom it is news.
func (db *database) tell(loss Loss, isNews func(*Subscriber) bool) (told int) {
	db.mu.Lock()
	db.inGap = loss.Reason != reasonRestored
	for _, c := range db.cursors {
		if s := c.subscriber; c.active && isNews(s) {
			s.inGap = db.inGap
			s.record(loss)
			db.woken = s.appendIfUnqueued(db.woken)
			told++
		}
	}
	db.lineUp(&db.router.sweepers.losses)
	db.mu.Unlock()
	db.Flush()
	return told
}

// cursor returns the cursor of s on a channel, or nil.
func (db *database) cursor(s *Subscriber, name string) *cursor {
	return db.cursors[membership{s, db.channels[name]}]
}

// addCursor returns a cursor that is not active yet.
func (db *database) addCursor(s *Subscriber, name string) *cursor {
	ch := db.channels[name]
	if ch == nil {
		ch = &channel{name: name}
		db.channels[name] = ch
	}
	ch.cursors++
	c := &cursor{subscriber: s, channel: ch, slot: len(s.cursors)}
	s.cursors = append(s.cursors, c)
	db.cursors[membership{s, ch}] = c
	return c
}

// removeCursor drops what c has yet to read. If c was active, the caller owes
// the listener its reference.
func (db *database) removeCursor(c *cursor) {
	s, ch := c.subscriber, c.channel
	if c.next != nil {
		s.move(c, nil)
	}
	if c.active {
		ch.caughtUp = removeAt(ch.caughtUp, c.index, func(moved *cursor) { moved.index = c.index })
	}
	s.cursors = removeAt(s.cursors, c.slot, func(moved *cursor) { moved.slot = c.slot })
	c.removed = true
	delete(db.cursors, membership{s, ch})
	if ch.cursors--; ch.cursors == 0 {
		delete(db.channels, ch.name)
	}
}

// leave notes that a subscriber was closed.
func (db *database) leave() {
	if db.subscribers--; db.subscribers > 0 {
		return
	}
	if db.closer == nil {
		db.closer = time.AfterFunc(databaseLinger, func() { db.router.closeIfUnused(db) })
	} else {
		db.closer.Reset(databaseLinger)
	}
}

// removeAt fills the hole with the last element, and reports that to moved.
func removeAt[T any](list []*T, index int, moved func(*T)) []*T {
	last := len(list) - 1
	list[index] = list[last]
	moved(list[index])
	list[last] = nil
	return list[:last]
}
