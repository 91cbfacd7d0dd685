package proxy

import (
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session"
)

// clientActivity is what a client does, and since when.
type clientActivity struct {
	kind       session.Activity
	hasBackend bool          // so that a query's time leaves out its wait for one
	began      time.Duration // after the client connected
}

// noteActivity reads the clock only at a change.
func (c *client) noteActivity() {
	kind := c.session.Activity()
	hasBackend := kind == session.Running && c.backend != nil
	if kind != c.activity.kind || hasBackend != c.activity.hasBackend {
		c.activity = clientActivity{kind, hasBackend, time.Since(c.connected)}
	}
}
