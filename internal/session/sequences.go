package session

import (
	"bytes"
	"time"

	"github.com/pgherald/pgherald/wire"
)

// What currval and lastval return stays on a backend and cannot be moved. Once a pool has seen them
// used, a client keeps its backend for a moment after a write, in case it asks next. And the guard
// discards an earlier client's values, so that they fail rather than return one of those.
const discardSequences = "DISCARD SEQUENCES"

const (
	// keptTurns is how many transactions may come between a write and the question, such as a driver's DEALLOCATE.
	keptTurns = 3
	// The moment for a client that has asked before, and for any other.
	keptForReader = 250 * time.Millisecond
	keptForOthers = 25 * time.Millisecond
)

// owner says whose values currval and lastval may return on a backend.
type owner uint8

const (
	thisClient owner = iota
	earlierClient
	bothClients // this one has drawn a value since, which is the one that lastval returns
)

// sequenceUse is what a client has done with sequences.
type sequenceUse uint8

const (
	hasDrawn sequenceUse = 1 << iota
	hasRead
)

// drew records that the client may have drawn a value from a sequence.
func (s *Session) drew() {
	b := s.backend
	s.sequences |= hasDrawn
	if b.keptTurns = keptTurns; b.sequences == earlierClient {
		b.sequences = bothClients
	}
}

// readSequences is the step ahead of a statement that reads one. The pool's first has had no guard for that.
func (s *Session) readSequences(m *message) outcome {
	b := s.backend
	s.sequences, b.keptTurns = s.sequences|hasRead, 0
	if s.config.Pool.readsSequences.Store(true); b.sequences == thisClient || s.stillFailed() {
		return done
	}
	if o := s.drain(); o != done || b.sequences == bothClients {
		return o
	}
	return s.runFor(m, []string{discardSequences}, func() { b.sequences = thisClient })
}

// giveBack releases the backend after a transaction, at once or in a moment.
func (s *Session) giveBack() {
	b := s.backend
	if b.keptTurns == 0 || !s.config.Pool.readsSequences.Load() || b.mustClose || s.ending != nil || b.turns >= 4*fairShare && s.host.Contended() {
		s.release(Reuse)
		return
	}
	b.keptTurns--
	b.turns++
	if s.sequences&hasRead != 0 {
		s.host.WakeAfter(keptForReader)
	} else {
		s.host.WakeAfter(keptForOthers)
	}
}

// withSequenceHint adds the cure to the error of a currval or lastval that has found nothing.
func (s *Session) withSequenceHint(frame []byte) []byte {
	if s.sequences&hasDrawn == 0 || !bytes.Contains(frame, []byte("\x00C55000\x00")) || !bytes.Contains(frame, []byte("\x00Rlastval\x00")) && !bytes.Contains(frame, []byte("\x00Rcurrval_oid\x00")) {
		return nil
	}
	return wire.Append(nil, 'E', string(frame[wire.HeaderSize:len(frame)-1]),
		"HThe value may be on another backend of the pool. Use INSERT ... RETURNING, or ask in the same transaction.", end, end)
}
