package proxy

import (
	"context"

	"github.com/pgherald/pgherald/proxy/internal/session"
	"github.com/pgherald/pgherald/wire"
)

// Signal acts on the pooled client of a cluster that was told processID at login, and
// returns the role that it logged in as. The caller decides who may send a signal.
func (s *Server) Signal(ctx context.Context, cluster string, processID uint32, signal wire.Signal) (role string, found bool) {
	s.mu.Lock()
	c := s.clients[processID]
	s.mu.Unlock()
	if c == nil || c.cluster.Name != cluster || !c.answersTo(processID) {
		return "", false
	}
	switch signal {
	case wire.SignalNone:
	case wire.SignalCancel:
		ctx, stop := context.WithTimeout(ctx, cancelTimeout)
		defer stop()
		c.cancel(ctx)
	case wire.SignalTerminate:
		c.close(session.Killed, session.ErrKilled)
	default:
		return "", false
	}
	return c.user, true
}

// SignalAnywhere is Signal for a client of this server, of its hub, or of another gateway of that hub.
// It blocks, and takes the lock of the client that it finds.
func (s *Server) SignalAnywhere(ctx context.Context, cluster string, processID uint32, signal wire.Signal) (role string, found bool) {
	if processID < firstSlot {
		return "", false
	}
	role, found = s.Signal(ctx, cluster, processID, signal)
	forward := s.clusterNamed(cluster).ForwardSignal
	if found || forward == nil {
		return role, found
	}
	return forward(ctx, processID, signal)
}

// answersTo is false for the slot of a client in session mode, which was told its backend's id.
func (c *client) answersTo(processID uint32) (answers bool) {
	c.do(func() { answers = c.stage == serving && c.key.processID == processID })
	return answers
}
