package proxy

import (
	"context"
	"maps"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session"
)

// Pause makes the clients of a database, or of all if it is empty, wait instead
// of getting a backend. It returns once its pooled backends are all closed.
func (s *Server) Pause(ctx context.Context, database string) error {
	s.setPaused(database, true)
	for _, p := range s.poolsOf(database) {
		if err := p.AwaitEmpty(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Resume undoes Pause and Kill.
func (s *Server) Resume(database string) { s.setPaused(database, false) }

func (s *Server) setPaused(database string, paused bool) {
	s.steering.Lock()
	defer s.steering.Unlock()
	s.mu.Lock()
	if database == "" {
		clear(s.paused)
	}
	if s.paused[database] = paused; !paused && !s.paused[""] {
		delete(s.paused, database)
	}
	s.mu.Unlock()
	for _, p := range s.poolsOf(database) {
		p.Pause(paused)
	}
}

func (s *Server) isPaused(database string) bool {
	if paused, named := s.paused[database]; named {
		return paused
	}
	return s.paused[""]
}

// Reconnect closes the backends of a database, or of all if it is empty, each as soon as it is unused.
func (s *Server) Reconnect(database string) {
	for _, p := range s.poolsOf(database) {
		p.Retire()
	}
}

// Kill closes the clients and backends of a database, or of all if it is empty, at once. New clients wait until Resume.
func (s *Server) Kill(database string) {
	s.setPaused(database, true)
	s.kill(func(who *identity, _ uint32) bool { return database == "" || who.alias == database })
}

// KillClient closes the client that has this ID in Clients, and reports whether there is one.
func (s *Server) KillClient(id uint32) bool {
	return s.kill(func(_ *identity, slot uint32) bool { return slot == id })
}

func (s *Server) kill(chosen func(who *identity, slot uint32) bool) (found bool) {
	s.mu.Lock()
	clients, tunnels := slices.Collect(maps.Values(s.clients)), slices.Collect(maps.Values(s.tunnels))
	s.mu.Unlock()
	for _, c := range clients {
		if chosen(&c.identity, c.key.slot) {
			c.close(session.Killed, session.ErrKilled)
			found = true
		}
	}
	for _, t := range tunnels {
		if chosen(&t.identity, t.key.slot) {
			t.abort(session.Killed, session.ErrKilled)
			found = true
		}
	}
	return found
}

// Disable refuses new clients of a database. Those that are connected stay.
func (s *Server) Disable(database string) { s.disabled.Store(database, nil) }

// Enable undoes Disable.
func (s *Server) Enable(database string) { s.disabled.Delete(database) }

func (s *Server) isDisabled(database string) bool {
	_, disabled := s.disabled.Load(database)
	return disabled
}

// cut ends a backend whose server is no longer the primary, and tells its client.
func (b *backend) cut(cause error) {
	b.mu.Lock()
	b.dead.Store(true) // so that nobody else gets it
	b.mu.Unlock()
	if c := b.owner.Load(); c != nil {
		c.do(func() {
			if c.backend == b {
				c.session.Close(session.BackendLost, cause)
			}
		})
	}
	b.socket.Sever()
	b.pool.Spoil(b.place)
}
