package proxy

import (
	"time"

	"github.com/pgherald/pgherald/internal/session"
)

// waiter is a client's place in its pool's queue.
type waiter struct {
	queued         bool
	since          time.Time
	previous, next *client
}

// queue links clients through their waiter, so that waiting allocates nothing. MaxClients bounds it.
type queue struct {
	first, last *client
	length      int
}

func (q *queue) push(c *client, now time.Time) {
	c.waiter = waiter{queued: true, since: now, previous: q.last}
	if q.last == nil {
		q.first = c
	} else {
		q.last.next = c
	}
	q.last = c
	q.length++
}

func (q *queue) remove(c *client) bool {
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
	c.waiter = waiter{}
	q.length--
	return true
}

// grant ends a client's wait, with a backend or an error.
type grant struct {
	client  *client
	backend *backend
	err     error
}

// grants collects them under a lock, to be delivered without. There is rarely more than one.
type grants struct {
	first grant
	rest  []grant
}

func (g *grants) add(one grant) {
	if g.first.client == nil {
		g.first = one
	} else {
		g.rest = append(g.rest, one)
	}
}

func (g *grants) deliver() {
	if g.first.client != nil {
		g.first.deliver()
	}
	for _, one := range g.rest {
		one.deliver()
	}
}

func (g grant) deliver() {
	c := g.client
	c.mu.Lock()
	defer c.unlock()
	switch {
	case c.stage >= finished: // only after an internal error
		if g.backend != nil {
			c.pool.release(g.backend, session.Reuse, &c.grants)
		}
	case g.err != nil:
		c.session.AcquireFailed(g.err, isPermanent(g.err))
	case c.bind(g.backend):
		c.session.Attach(g.backend.state)
	default:
		c.session.Attach(nil)
	}
}
