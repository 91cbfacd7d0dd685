package proxy

import "sync/atomic"

// buffers counts the bytes that the clients of a cluster hold in the proxy.
//
// While they are over their limit, memory is scarce, and nobody may add more than a few kilobytes: sockets are read in
// small pieces, a backend pauses as soon as its client has a backlog, and the rest of a long
// message is read only by a client that has a backend. So those who could free memory never wait for it.
type buffers struct {
	limit atomic.Int64
	used  atomic.Int64
	// kept is what idle clients hold of their unnamed statements. It has a limit of its own, since only they can end it.
	kept atomic.Int64
}

// keptShare is the part of the limit that is allowed for kept in addition.
const keptShare = 4

func (b *buffers) IsScarce() bool { return b.used.Load() > b.limit.Load() }

// account tells the cluster of what a client holds now.
func (c *client) account(used, kept int) {
	b := &c.cluster.buffers
	if used != c.buffered {
		b.used.Add(int64(used - c.buffered))
		c.buffered = used
	}
	if kept != c.kept {
		b.kept.Add(int64(kept - c.kept))
		c.kept = kept
	}
}

func (h *host) MemoryIsScarce() bool { return h.cluster.buffers.IsScarce() }

func (h *host) MayKeepStatement() bool {
	b := &h.cluster.buffers
	return b.kept.Load() < b.limit.Load()/keptShare
}
