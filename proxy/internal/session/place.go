package session

import (
	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// begin holds the steps that make a backend fit to run m. Found is what m may do, or nil if nothing is known of it.
func (s *forwarder) begin(m *input.Message, found *sqlscan.Result) outcome {
	if o := s.consultCatalog(); o != done {
		return o
	}
	if s.config.ReadOnly {
		if o := s.admitReader(found); o != done {
			return o
		}
	}
	profile := s.client.Profile(backend.Transaction, found)
	profile.NeedsPrimary = profile.NeedsPrimary || s.config.ReadOnly && s.listensInLongQuery(m)
	if o := s.place(profile); o != done {
		return o
	}
	if o := s.keepCurrent(found); o != done {
		return o
	}
	if s.tx.Begun() {
		if o := s.restoreSettings(noteFor(m)); o != done {
			return o
		}
	} else if o := s.open(m, found); o != done {
		return o
	}
	if !m.Whole() && m.Kind != 'B' {
		found = nil // only its start has been scanned
	}
	if s.backend.MustReplan(profile, found) && !s.tx.StillAborted() {
		return s.replan(m)
	}
	s.backend.Runs(profile, found)
	if found == nil || found.Count != found.Configures || len(found.Statements) > 0 {
		s.tx.Root()
	}
	return done
}

// replan is the step that discards the backend's plans.
func (s *forwarder) replan(m *input.Message) outcome {
	if o := s.drain(); o != done {
		return o
	}
	b := s.backend
	return s.runFor(m, []string{backend.DiscardPlans}, func([][]string) { b.DiscardedPlans() })
}

// consultCatalog is the step that waits for a catalog that has been resting.
func (s *forwarder) consultCatalog() outcome {
	s.config.Catalog.View() // which keeps it from resting
	if s.client.Catalog().State != catalog.Resting {
		return done
	}
	s.host.AwaitCatalog()
	return s.await(forCatalog)
}

// place is the step that obtains a backend whose imprint suits the client. A transaction
// that has only begun and configured itself can still move to another, as for SET LOCAL temp_buffers.
func (s *forwarder) place(profile *backend.Client) outcome {
	const callsForImprint = sqlscan.SetsPath | sqlscan.SetsIdentity | sqlscan.SetsTempBuffers
	switch b := s.backend; {
	case b == nil || b == s.placedOn:
	case !s.tx.Begun():
		if !b.Suits(profile) && s.Pinned() == "" && b.quiet() {
			s.release(Reuse)
		}
	case !profile.Effects.Has(callsForImprint) && !profile.NeedsUnused && !profile.NeedsPrimary, b.Suits(profile), s.Pinned() != "":
	case s.drain() != done:
		return forReplies
	case s.tx.Movable() && b.quiet():
		s.release(Discard)
		s.tx.Move()
		s.client.Statements.Unnamed.EndBatch()
	}
	o := s.acquire(Want{Client: profile, Fresh: s.tx.Moving()})
	s.placedOn = s.backend
	return o
}

// open holds the steps before the first message of a transaction.
func (s *forwarder) open(m *input.Message, found *sqlscan.Result) outcome {
	if s.tx.Moving() {
		return s.reopen()
	}
	if o := s.notifier.open(m, found); o != done {
		return o
	}
	s.guard()
	if s.in.Guarded() && !m.Whole() {
		return s.drain()
	}
	return done
}

// reopen is the step that starts a transaction again on the backend to which it has moved.
func (s *forwarder) reopen() outcome {
	s.notifier.markOwn()
	s.guard()
	s.tx.Begin()
	return s.ask([]string{s.tx.Opening()}, func(_ [][]string, err error) {
		if err != nil {
			s.disconnect(StateLost, errSettings(err))
		}
		s.tx.Moved()
	})
}

// discardForeignSequences is the step before a statement that reads one. The pool's first has had no guard for that.
func (s *forwarder) discardForeignSequences(m *input.Message, found *sqlscan.Result) outcome {
	if !found.Effects.Has(sqlscan.ReadsSequences) {
		return done
	}
	s.client.ReadsSequences()
	b := s.backend
	if !b.HasForeignSequences() || s.tx.StillAborted() {
		return done
	}
	if o := s.drain(); o != done {
		return o
	}
	return s.runFor(m, []string{backend.DiscardSequences}, func([][]string) { b.DiscardedSequences() })
}

// refreshCaches is the step before a CREATE ... IF NOT EXISTS in the middle of a transaction.
func (s *forwarder) refreshCaches(m *input.Message, found *sqlscan.Result) outcome {
	if s.refreshed || !found.Effects.Has(sqlscan.CreatesIfMissing) || !s.tx.InBlock() || s.tx.StillAborted() || found.Configures > 0 {
		return done
	}
	if o := s.drain(); o != done {
		return o
	}
	return s.runFor(m, []string{client.RefreshSQL}, func([][]string) { s.refreshed = true })
}
