package session

import (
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
func (s *ledger) drew() {
	b := s.backend
	s.sequences |= hasDrawn
	if b.keptTurns = keptTurns; b.sequences == earlierClient {
		b.sequences = bothClients
	}
}

// withSequenceHint adds the cure to the error of a currval or lastval that has found nothing.
func (s *ledger) withSequenceHint(frame []byte) []byte {
	if s.sequences&hasDrawn == 0 || !hasField(frame, "C55000") || !hasField(frame, "Rlastval") && !hasField(frame, "Rcurrval_oid") {
		return nil
	}
	return wire.Append(nil, 'E', string(frame[wire.HeaderSize:len(frame)-1]),
		"HThe value may be on another backend of the pool. Use INSERT ... RETURNING, or ask in the same transaction.", end, end)
}
