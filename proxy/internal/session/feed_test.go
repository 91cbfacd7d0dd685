package session

import (
	"maps"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/channels"
)

// fakeFeed is one client's share of the notifications, in memory.
type fakeFeed struct {
	channels map[string]bool
	queue    []notification
	own      [2]uint32
	// A barrier passes once the listener has reached passAt, which is -1 if none is under way.
	passAt  int
	joining []string
	log     *[]notification
	loss    error
}

func (f *fakeFeed) Listen(channels []string) { f.joining, f.passAt = channels, len(*f.log) }
func (f *fakeFeed) SetOwn(from, to uint32)   { f.own = [2]uint32{from, to} }
func (f *fakeFeed) Loss() error              { return f.loss }
func (f *fakeFeed) SetStall(channels.Stall)  {}
func (f *fakeFeed) Close()                   { f.channels, f.queue, f.passAt = nil, nil, -1 }

func (f *fakeFeed) Unlisten(channels []string) {
	maps.DeleteFunc(f.channels, func(name string, _ bool) bool { return slices.Contains(channels, name) })
	f.queue = slices.DeleteFunc(f.queue, func(n notification) bool { return !f.channels[n.channel] })
}

func (f *fakeFeed) Lag() (size int) {
	for _, n := range f.queue {
		size += len(n.frame(nil))
	}
	return size
}

func (f *fakeFeed) Read(dst []byte, limit int) ([]byte, error) {
	for start := len(dst); len(f.queue) > 0 && len(dst)-start < limit; f.queue = f.queue[1:] {
		dst = f.queue[0].frame(dst)
	}
	loss := f.loss
	f.loss = nil
	return dst, loss
}

// hear queues a notification, and reports whether it is for this feed.
func (f *fakeFeed) hear(n notification) bool {
	if !f.channels[n.channel] {
		return false
	}
	if n.sender == f.own[0] {
		n.sender = f.own[1]
	}
	f.queue = append(f.queue, n)
	return true
}

func (f *fakeFeed) pass() {
	for _, name := range f.joining {
		f.channels[name] = true
	}
	f.passAt = -1
}
