package fanout

import (
	"bytes"
	"container/heap"
	"math"
	"time"

	"github.com/pgherald/pgherald/internal/notification"
)

// entryOverhead is the memory of an entry beside its frame.
const entryOverhead = 64

// entry is one notification in its channel's log.
type entry struct {
	frame    []byte
	next     *entry
	sequence uint64 // orders it among the entries of all channels
	before   tally  // what the channel carried before it
	cursors  int    // how many will read it next
}

type tally struct{ count, bytes int64 }

func (e *entry) cost() int64 { return int64(cap(e.frame)) + entryOverhead }

// channel holds one log for all of its subscribers, from the oldest entry that
// any of them has yet to read.
type channel struct {
	name       string
	head, tail *entry
	carried    tally
	rate       float64 // notifications a second, as of last
	last       time.Time
	cursors    int       // active or not
	caughtUp   []*cursor // the active cursors with nothing to read
	line       line      // guarded by the sweepers' lock
}

func (ch *channel) append(frame []byte, sequence uint64) *entry {
	added := &entry{frame: bytes.Clone(frame), sequence: sequence, before: ch.carried}
	now := time.Now()
	ch.rate, ch.last = ch.rateAt(now)+1/rateMemory.Seconds(), now
	ch.carried.count++
	ch.carried.bytes += int64(len(frame))
	if ch.head == nil {
		ch.head = added
	} else {
		ch.tail.next = added
	}
	ch.tail = added
	return added
}

// rateMemory is the time constant of a channel's rate.
const rateMemory = 2 * time.Second

func (ch *channel) rateAt(now time.Time) float64 {
	return ch.rate * math.Exp(-float64(now.Sub(ch.last))/float64(rateMemory))
}

// trim drops the entries that everyone has read, and returns their cost.
func (ch *channel) trim() (freed int64) {
	for ch.head != nil && ch.head.cursors == 0 {
		freed += ch.head.cost()
		ch.head = ch.head.next
	}
	if ch.head == nil {
		ch.tail = nil
	}
	return freed
}

// cursor is the place of one subscriber in one channel's log.
type cursor struct {
	subscriber *Subscriber
	channel    *channel
	next       *entry // nil when caught up
	index      int    // in the subscriber's queue, or else in the channel's caughtUp
	slot       int    // in the subscriber's cursors
	requests   int32  // calls to Listen that would activate it
	active     bool   // it holds a reference at the listener
	removed    bool
}

func (c *cursor) catchUp() {
	c.index = len(c.channel.caughtUp)
	c.channel.caughtUp = append(c.channel.caughtUp, c)
}

// queue is a heap of a subscriber's cursors that have something to read, the oldest first.
type queue []*cursor

func (q queue) Len() int           { return len(q) }
func (q queue) Less(i, j int) bool { return q[i].next.sequence < q[j].next.sequence }

func (q queue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].index, q[j].index = i, j
}

func (q *queue) Push(item any) {
	c, _ := item.(*cursor)
	c.index = len(*q)
	*q = append(*q, c)
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	(*q)[last] = nil
	*q = (*q)[:last]
	return nil
}

// runnerUp returns the oldest sequence outside the first cursor's channel.
func (q queue) runnerUp() uint64 {
	oldest := uint64(math.MaxUint64)
	for _, c := range q[1:min(3, len(q))] {
		oldest = min(oldest, c.next.sequence)
	}
	return oldest
}

func (q queue) size() (size tally) {
	for _, c := range q {
		size.count += c.channel.carried.count - c.next.before.count
		size.bytes += c.channel.carried.bytes - c.next.before.bytes
	}
	return size
}

// holdsSince reports whether an entry with this sequence or a later one is queued.
func (q queue) holdsSince(sequence uint64) bool {
	for _, c := range q {
		if c.channel.tail.sequence >= sequence {
			return true
		}
	}
	return false
}

// enqueue adds a cursor that stands at the newest entry, which keeps the heap's order.
func (s *Subscriber) enqueue(c *cursor) {
	if len(s.queue) == 0 {
		s.behindIndex = len(s.db.behind)
		s.db.behind = append(s.db.behind, s)
	}
	s.queue.Push(c)
}

// move advances a cursor of the queue to an entry, or with nil past the last.
func (s *Subscriber) move(c *cursor, to *entry) {
	c.next.cursors--
	if to != nil {
		to.cursors++
		c.next = to
		heap.Fix(&s.queue, c.index)
	} else {
		heap.Remove(&s.queue, c.index)
		c.next = nil
		c.catchUp()
	}
	if freed := c.channel.trim(); freed > 0 {
		s.db.router.totalBytes.Add(-freed)
		s.db.router.garbage.Add(freed)
	}
	if len(s.queue) == 0 {
		s.db.behind = removeAt(s.db.behind, s.behindIndex, func(moved *Subscriber) { moved.behindIndex = s.behindIndex })
		s.armed = true
		s.pastOwners = nil
		s.stuckSince = time.Time{}
	}
}

// take appends the oldest frames that precede the sequence end, until dst is
// full bytes long. It returns how many they were.
func (s *Subscriber) take(dst []byte, full int, end uint64) (_ []byte, count uint64) {
	for len(s.queue) > 0 && len(dst) < full && s.queue[0].next.sequence < end {
		c, stop := s.queue[0], min(end, s.queue.runnerUp())
		rewrite := s.owner.backend != 0 || len(s.pastOwners) > 0
		e := c.next
		for ; e != nil && e.sequence < stop && len(dst) < full; e = e.next {
			dst = append(dst, e.frame...)
			if rewrite {
				s.rewriteSender(dst[len(dst)-len(e.frame):], e.sequence)
			}
			count++
		}
		s.move(c, e)
	}
	return dst, count
}

// owner is one call to SetOwn, which applies to the sequences in [from, until).
type owner struct {
	from, until     uint64
	backend, client uint32
}

func (s *Subscriber) rewriteSender(frame []byte, sequence uint64) {
	for len(s.pastOwners) > 0 && s.pastOwners[0].until <= sequence {
		s.pastOwners = s.pastOwners[1:]
	}
	own := s.owner
	if len(s.pastOwners) > 0 {
		own = s.pastOwners[0]
	}
	if own.backend != 0 && sequence >= own.from && notification.Sender(frame) == own.backend {
		notification.SetSender(frame, own.client)
	}
}
