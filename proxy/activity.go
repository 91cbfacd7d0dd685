package proxy

import (
	"time"

	"github.com/pgherald/pgherald/fanout"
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
	if kind == c.activity.kind && hasBackend == c.activity.hasBackend {
		return
	}
	c.activity = clientActivity{kind, hasBackend, time.Since(c.connected)}
	if c.subscriber != nil && c.subscriberName != c.session.ApplicationName() {
		c.nameSubscriber()
	}
}

// nameSubscriber lets the router say who it is that lags, or loses notifications.
func (c *client) nameSubscriber() {
	c.subscriberName = c.session.ApplicationName()
	c.subscriber.SetPeer(fanout.Peer{Kind: "client", ID: c.key.slot, Name: c.subscriberName, Addr: address(c.remote)})
}
