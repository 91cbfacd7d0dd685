// Package link gives tests a network path that they can spoil: a loopback port that forwards to a server.
package link

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// Link is an address in front of a server, like a load balancer's.
type Link struct {
	Addr    string
	options Options

	mu       sync.Mutex
	target   string
	open     map[*connection]bool
	ended    bool // the test has
	delays   map[direction]time.Duration
	hung     map[string]bool // by target
	dropping bool
	healed   chan struct{} // closed and replaced by Heal
}

type direction int

const (
	requests direction = iota
	replies
)

type connection struct {
	client, server net.Conn
	target         string
}

// New forwards a free loopback port to target until the test ends.
func New(t testing.TB, target string) *Link {
	t.Helper()
	return Options{}.New(t, target)
}

// New is the function of that name for these options.
func (o Options) New(t testing.TB, target string) *Link {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l := &Link{
		Addr: listener.Addr().String(), options: o, target: target, healed: make(chan struct{}),
		open: map[*connection]bool{}, delays: map[direction]time.Duration{}, hung: map[string]bool{},
	}
	Serve(t, listener, func(client net.Conn) {
		if c := l.connect(client); c != nil {
			l.serve(c)
		}
	})
	t.Cleanup(func() { // runs before that of Serve, which waits for the connections
		l.locked(func() {
			l.ended = true
			l.cut()
		})
		l.Heal()
	})
	return l
}

// Redirect leads new connections to another server, and leaves the open ones where they are.
func (l *Link) Redirect(target string) { l.locked(func() { l.target = target }) }

// SwitchTo closes the connections, and leads new ones to another server.
func (l *Link) SwitchTo(target string) {
	l.locked(func() {
		l.target = target
		l.cut()
	})
}

// DelayRequests holds what travels to the server for at least this long.
func (l *Link) DelayRequests(delay time.Duration) { l.locked(func() { l.delays[requests] = delay }) }

// DelayReplies holds what travels from the server for at least this long.
func (l *Link) DelayReplies(delay time.Duration) { l.locked(func() { l.delays[replies] = delay }) }

// Hang holds all bytes to and from the present target until Heal.
func (l *Link) Hang() { l.locked(func() { l.hung[l.target] = true }) }

// BlackHole discards all bytes in both directions. Neither side learns that the other has closed.
func (l *Link) BlackHole() { l.locked(func() { l.dropping = true }) }

// Heal releases the bytes that are held. After BlackHole it closes the connections, which may have lost some.
func (l *Link) Heal() {
	l.locked(func() {
		if l.dropping {
			l.cut()
		}
		l.dropping = false
		clear(l.delays)
		clear(l.hung)
		close(l.healed)
		l.healed = make(chan struct{})
	})
}

// AwaitNoneTo waits until no connection to target is left.
func (l *Link) AwaitNoneTo(t testing.TB, target string) {
	t.Helper()
	pgtest.Eventually(t, "no connection to "+target+" is left", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		for c := range l.open {
			if c.target == target {
				return false
			}
		}
		return true
	})
}

func (l *Link) locked(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

// cut needs the lock.
func (l *Link) cut() {
	for c := range l.open {
		_, _ = c.client.Close(), c.server.Close()
	}
}

// connect closes client and returns nil if the server is away. It dials under
// the lock, so that no connection reaches the old target after a switch.
func (l *Link) connect(client net.Conn) *connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ended {
		server, err := net.Dial("tcp", l.target)
		if err == nil {
			c := &connection{client: client, server: server, target: l.target}
			l.open[c] = true
			return c
		}
	}
	_ = client.Close()
	return nil
}
