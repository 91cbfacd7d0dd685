package client

import (
	"time"

	"github.com/pgherald/pgherald/wire"
)

// What currval and lastval return stays on a backend and cannot be moved. Once a pool has seen them
// used, a client keeps its backend for a moment after a write, in case it asks next.
const (
	// keptTurns is how many transactions may come between a write and the question, such as a driver's DEALLOCATE.
	keptTurns = 3
	// maxKeptTurns is how many a client that keeps writing has before it lets others have the backend.
	maxKeptTurns = 64
	// The moment for a client that has asked before, and for any other.
	keptForReader = 250 * time.Millisecond
	keptForOthers = 25 * time.Millisecond
)

// sequences is what a client has done with them.
type sequences struct {
	hasDrawn, hasRead bool
	turnsLeft         uint8 // transactions after which it keeps its backend
	turnsKept         uint8 // and those after which it has
}

func (q *sequences) drew() { q.hasDrawn, q.turnsLeft = true, keptTurns }

func (q *sequences) lease() { q.turnsLeft, q.turnsKept = 0, 0 }

// Inserted follows an INSERT, which may have drawn a value.
func (c *Client) Inserted() { c.sequences.drew() }

// ReadsSequences precedes a call of currval or lastval.
func (c *Client) ReadsSequences() {
	c.sequences.hasRead, c.sequences.turnsLeft = true, 0
	c.config.Pool.readsSequences.Store(true)
}

// KeepsForSequences returns for how long it keeps its backend after this transaction, or 0.
func (c *Client) KeepsForSequences(pool interface{ Contended() bool }) time.Duration {
	q := &c.sequences
	if q.turnsLeft == 0 || !c.config.Pool.readsSequences.Load() || q.turnsKept >= maxKeptTurns && pool.Contended() {
		return 0
	}
	q.turnsLeft--
	q.turnsKept = min(q.turnsKept+1, maxKeptTurns)
	if q.hasRead {
		return keptForReader
	}
	return keptForOthers
}

// WithSequenceHint adds the cure to the error of a currval or lastval that has found nothing. For any other it returns nil.
func (c *Client) WithSequenceHint(frame []byte) []byte {
	if !c.sequences.hasDrawn || !wire.HasField(frame, "C55000") || !wire.HasField(frame, "Rlastval") && !wire.HasField(frame, "Rcurrval_oid") {
		return nil
	}
	return wire.Append(nil, 'E', string(frame[wire.HeaderSize:len(frame)-1]),
		"HThe value may be on another backend of the pool. Use INSERT ... RETURNING, or ask in the same transaction.", end, end)
}
