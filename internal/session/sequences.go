package session

import "github.com/pgherald/pgherald/internal/session/sqlscan"

// What currval and lastval return stays on a backend and cannot be moved, but it
// can be discarded, so that they fail rather than return another client's value.
// That costs a round trip, which a pool pays only once it has seen them used.

var discardSequences = []string{"DISCARD SEQUENCES"}

// sequenceState says whose values a backend may hold.
type sequenceState struct {
	foreign bool // an earlier client's
	own     bool // the current one was seen to draw some
}

// forgetForeignSequences is the step ahead of a transaction.
func (s *Session) forgetForeignSequences(m *message) bool {
	b := s.backend
	if !b.sequences.foreign || b.sequences.own || !s.config.Pool.readsSequences.Load() {
		return true
	}
	if s.drain() {
		s.runFor(m, discardSequences, func() { b.sequences.foreign = false })
	}
	return false
}

// guardSequences is the step ahead of a statement, for the pool's first reader.
func (s *Session) guardSequences(m *message, effects sqlscan.Effects) bool {
	if !effects.Has(sqlscan.ReadsSequences) {
		return true
	}
	s.config.Pool.readsSequences.Store(true)
	if !s.backend.sequences.foreign || s.stillFailed() {
		return true
	}
	return s.drain() && s.forgetForeignSequences(m)
}
