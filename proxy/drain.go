package proxy

import (
	"context"
	"time"
)

const (
	// drainGrace lets a client that has just connected run its first queries before a drain closes it.
	drainGrace = time.Second
	// drainPace is the time between two clients of a drain, so that they do not all reconnect at once.
	drainPace = 2 * time.Millisecond
)

// Drain stops accepting, lets transactions finish, and closes each client with
// FATAL once it is idle and not pinned. It returns when all are gone, or when ctx ends.
func (s *Server) Drain(ctx context.Context) error {
	s.stopAccepting()
	period := time.Duration(s.Report().Clients) * drainPace
	if deadline, limited := ctx.Deadline(); limited {
		period = min(period, time.Until(deadline)/4)
	}
	s.Dismiss(ctx, period)
	select {
	case <-s.drained:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Dismiss has the present clients closed as in a drain, at even intervals over a period. It returns after the last.
func (s *Server) Dismiss(ctx context.Context, period time.Duration) {
	clients, began := s.allClients(), time.Now()
	for i, c := range clients {
		if wait := period*time.Duration(i)/time.Duration(len(clients)) - time.Since(began); wait > 0 {
			select {
			case <-time.After(wait):
			case <-ctx.Done():
			}
		}
		c.drain()
	}
}

func (c *client) drain() {
	closeWhenIdle := func() { c.do(func() { c.session.CloseWhenIdle(shutdown, errShutdown) }) }
	if grace := drainGrace - time.Since(c.connected); grace > 0 {
		time.AfterFunc(grace, closeWhenIdle)
	} else {
		closeWhenIdle()
	}
}
