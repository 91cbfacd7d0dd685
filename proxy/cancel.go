package proxy

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"time"
)

const (
	// cancelTimeout bounds the delivery of a cancel request to Postgres.
	cancelTimeout = 10 * time.Second
	// firstSlot is above the id of any real process.
	firstSlot = 1 << 30
)

// key is a client's BackendKeyData.
type key struct {
	// processID is what the client is told: its slot, or its backend's own if it keeps that for good.
	processID uint32
	// slot is its place in the server's tables. It is too large for a real
	// process, and still positive as an int4.
	slot   uint32
	secret []byte
}

// newKey makes a secret of the length that Postgres uses for that minor version of the protocol.
func newKey(minor int) key {
	secret := make([]byte, 4)
	if minor >= 2 {
		secret = make([]byte, 32)
	}
	_, _ = rand.Read(secret) // it cannot fail
	return key{secret: secret}
}

// register finds a free slot for k and calls add with the server's lock held.
func (s *Server) register(k *key, add func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k.slot == 0 || s.clients[k.slot] != nil || s.tunnels[k.slot] != nil {
		var random [4]byte
		_, _ = rand.Read(random[:])
		k.slot = binary.BigEndian.Uint32(random[:])>>2 | firstSlot
	}
	k.processID = k.slot
	add()
}

func (k *key) hasSecret(secret []byte) bool { return subtle.ConstantTimeCompare(k.secret, secret) == 1 }

// Cancel carries out a cancel request, given as process id and secret, and
// reports whether it is for a client of this server. It returns once Postgres has the request.
func (s *Server) Cancel(ctx context.Context, request []byte) bool {
	if len(request) < 4 {
		return false
	}
	ctx, stop := context.WithTimeout(ctx, cancelTimeout)
	defer stop()
	processID, secret := binary.BigEndian.Uint32(request), request[4:]
	s.mu.Lock()
	c := s.clients[processID]
	s.mu.Unlock()
	if c == nil {
		if t := s.tunnelOf(processID, secret); t != nil {
			_ = t.backend.Cancel(ctx) // a cancel request has no reply to carry an error
			return true
		}
		c = s.ownerOf(processID, secret)
	}
	if c == nil || !c.key.hasSecret(secret) {
		return false
	}
	c.cancel(ctx)
	return true
}

// CancelClient cancels the query of the client that has this ID in Clients, and reports whether there is such a client.
func (s *Server) CancelClient(ctx context.Context, id uint32) bool {
	ctx, stop := context.WithTimeout(ctx, cancelTimeout)
	defer stop()
	s.mu.Lock()
	c, t := s.clients[id], s.tunnels[id]
	s.mu.Unlock()
	switch {
	case c != nil:
		c.cancel(ctx)
	case t != nil:
		_ = t.backend.Cancel(ctx) // as in Cancel
	}
	return c != nil || t != nil
}

// tunnelOf finds a client with a connection of its own. Backends of two servers can share a process id.
func (s *Server) tunnelOf(processID uint32, secret []byte) *tunnel {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.tunnels {
		if t.key.processID == processID && t.key.hasSecret(secret) {
			return t
		}
	}
	return nil
}

// ownerOf finds a client in session mode, which knows itself by its backend's process id.
func (s *Server) ownerOf(processID uint32, secret []byte) *client {
	for _, p := range s.poolsOf("") {
		for _, b := range p.backends() {
			if c := b.owner.Load(); b.conn.ProcessID == processID && c != nil && c.keepsBackend && c.key.hasSecret(secret) {
				return c
			}
		}
	}
	return nil
}

func (c *client) cancel(ctx context.Context) {
	var b *backend
	c.do(func() {
		if c.session.Cancel() != nil {
			b = c.backend
		}
	})
	if b == nil {
		return
	}
	err := b.conn.Cancel(ctx)
	if err != nil {
		c.server.log.Warn("a cancel request did not reach Postgres", "database", c.database, "error", err)
	}
	c.do(func() { c.session.Cancelled(b.state, err == nil) })
}
