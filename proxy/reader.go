package proxy

import (
	"fmt"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/proxy/internal/session"
	sessionbackend "github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/wire"
)

// reader is what a client has besides if its transactions go to standbys. The client's lock guards it.
type reader struct {
	// notified is when it last got a notification or a channel. It must see what was committed by then, however stale it may be.
	notified time.Time
	wait     *upstream.Wait
	wanted   pool.Want
}

func (c *client) need() upstream.Need {
	slack := time.Duration(c.pool.reading.staleness.Load())
	need := upstream.Need{Since: time.Now().Add(-slack), Slack: slack}
	if c.reader.notified.After(need.Since) {
		need.Since = c.reader.notified
	}
	return need
}

// acquireForReading is Acquire for a reader.
func (c *client) acquireForReading(wanted pool.Want) *session.Backend {
	var standby *upstream.Standby
	c.reader.wanted, c.reader.wait = wanted, nil
	if !wanted.Fresh && !c.profile.NeedsPrimary {
		standby, c.reader.wait = c.cluster.Upstream.Standbys().Choose(c.need(), c.chosen)
	}
	if c.reader.wait != nil {
		return nil
	}
	return c.acquireOn(standby)
}

// chosen ends the wait for a standby that has replayed enough.
func (c *client) chosen(standby *upstream.Standby) {
	c.do(func() {
		c.reader.wait = nil
		c.attachOn(standby)
	})
}

func (c *client) attachOn(standby *upstream.Standby) {
	if c.stage >= disconnected {
		c.session.Attach(nil)
	} else if b := c.acquireOn(standby); b != nil {
		c.session.Attach(b)
	}
}

// acquireOn takes nil for the primary.
func (c *client) acquireOn(standby *upstream.Standby) *session.Backend {
	c.source = c.pool.Pool
	if standby != nil {
		if branch := c.pool.branchOn(standby); branch != nil {
			c.source = branch
		}
	}
	return c.acquireFromSource(c.reader.wanted)
}

// countRead follows the binding of a reader's backend.
func (c *client) countRead(b *backend) {
	switch counters := &c.pool.database.counters; {
	case c.profile == nil || c.profile.Stay != sessionbackend.Transaction:
	case b.standby != nil:
		counters.standbyReads.Add(1)
	default:
		counters.primaryReads.Add(1)
	}
}

func (h *host) AwaitReplay() bool {
	c := (*client)(h)
	limit := c.pool.Stats().WaitTimeout
	need := c.need()
	need.Only, need.Deadline = c.backend.standby, time.Now().Add(limit)
	var found *upstream.Standby
	var wait *upstream.Wait
	replayed := func(found *upstream.Standby) {
		c.do(func() {
			if c.reader.wait != wait {
				return // it was cancelled
			}
			c.reader.wait = nil
			c.session.Replayed(c.errUnlessReplayed(found))
		})
	}
	found, wait = c.cluster.Upstream.Standbys().Choose(need, replayed)
	c.reader.wait = wait
	if found == nil && wait == nil {
		c.server.background.Go(func() { replayed(nil) })
	}
	return found != nil
}

func (c *client) errUnlessReplayed(found *upstream.Standby) error {
	if found != nil {
		return nil
	}
	err := wire.Errorf("53300", "the standby of this session's backend is not known to have the latest commits")
	err.Detail = "The session cannot move to another server."
	if reason := c.session.Pinned(); reason != "" {
		err.Detail = fmt.Sprintf("The session cannot move to another server: %s.", reason)
	}
	if failure := c.cluster.Upstream.Standbys().Failure(); failure != nil {
		err.Detail += fmt.Sprintf(" The primary cannot be asked: %v.", failure)
	}
	return err
}

// noteNotified follows a notification, or a new channel, of any client.
func (c *client) noteNotified() {
	if c.reader != nil {
		c.reader.notified = time.Now()
	}
}
