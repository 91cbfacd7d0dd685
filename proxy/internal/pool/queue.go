package pool

import "time"

const (
	// window is how far into the queue a free backend looks for a client that prefers it.
	window = 16
	// maxOvertakes bounds how often one client is passed over.
	maxOvertakes = 32
)

// Want is what a client prefers. The zero value takes any backend.
type Want struct {
	// Last prefers the backend that the client had last.
	Last bool
	// Tag, unless nil, prefers a backend that was released with an equal one. It
	// must be comparable, and costs no allocation if it is a pointer.
	Tag any
	// Fresh demands a backend that is opened for this client, in place of an old one if need be.
	Fresh bool
	// Filter, unless nil, demands a backend that it accepts, or else a fresh one.
	Filter Filter
}

// Filter judges backends that nobody uses. It runs under the set's lock, and must accept one that is new.
type Filter interface{ Accepts(Conn) bool }

// Owner is told the end of a wait, with no lock held. It gets a backend or an error.
type Owner interface{ Granted(*Backend, error) }

// Client is one client's place in a pool. Set Owner before use; the rest is guarded by the set's lock.
type Client struct {
	Owner Owner

	want  Want
	habit habit
	last  uint64 // a Backend.number, which keeps no closed backend in memory

	mayUseLane bool // set before any Acquire, and never changed

	waitsIn        *Pool // while it is queued
	queued         bool
	since          time.Time
	overtakes      int // that it will still put up with
	previous, next *Client
}

func (c *Client) accepts(b *Backend) bool {
	return !c.want.Fresh && (c.want.Filter == nil || c.want.Filter.Accepts(b.Conn))
}

func (c *Client) hadLast(b *Backend) bool { return c.want.Last && c.last == b.number }

func (c *Client) wantsTagOf(b *Backend) bool { return c.want.Tag != nil && c.want.Tag == b.tag }

// queue links clients to each other, so that waiting allocates nothing.
type queue struct {
	first, last *Client
	length      int
}

func (q *queue) push(c *Client, now time.Time) {
	q.length++
	c.queued, c.since, c.overtakes, c.previous = true, now, min(q.length, maxOvertakes), q.last
	if q.last == nil {
		q.first = c
	} else {
		q.last.next = c
	}
	q.last = c
}

func (q *queue) remove(c *Client) bool {
	if !c.queued {
		return false
	}
	if c.previous == nil {
		q.first = c.next
	} else {
		c.previous.next = c.next
	}
	if c.next == nil {
		q.last = c.previous
	} else {
		c.next.previous = c.previous
	}
	c.queued, c.previous, c.next = false, nil, nil
	q.length--
	return true
}

// popFor removes the client that is to get b. The queue must not be empty.
func (q *queue) popFor(b *Backend) *Client {
	chosen := q.first
	for c, seen := q.first, 0; c != nil && seen < window; c, seen = c.next, seen+1 {
		if (c.hadLast(b) || c.wantsTagOf(b)) && c.accepts(b) {
			chosen = c
			break
		}
		if c.overtakes == 0 {
			break
		}
	}
	for c := q.first; c != chosen; c = c.next {
		c.overtakes--
	}
	q.remove(chosen)
	return chosen
}

func (q *queue) longestWait(now time.Time) time.Duration {
	if q.first == nil {
		return 0
	}
	return now.Sub(q.first.since)
}

// Grants collects the waits that a call has ended. There is rarely more than one. The zero value is empty.
type Grants struct {
	first grant
	rest  []grant
}

type grant struct {
	client  *Client
	backend *Backend
	err     error
}

func (g *Grants) add(one grant) {
	if g.first.client == nil {
		g.first = one
	} else {
		g.rest = append(g.rest, one)
	}
}

// Deliver tells the owners, and empties g.
func (g *Grants) Deliver() {
	if g.first.client == nil {
		return
	}
	first, rest := g.first, g.rest
	*g = Grants{}
	first.client.Owner.Granted(first.backend, first.err)
	for _, one := range rest {
		one.client.Owner.Granted(one.backend, one.err)
	}
}
