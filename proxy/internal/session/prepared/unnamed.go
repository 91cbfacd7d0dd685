package prepared

import (
	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// Unnamed is a client's unnamed statement. For a text with nothing to find there is no Statement, and nothing is allocated.
type Unnamed[F any] struct {
	body     []byte // of the last Parse message that Postgres accepted; empty if there is none
	accepted *Statement[F]
	inFlight bytepool.Queue // the bodies of those that it has yet to answer
	// ofBatch is the statement for the rest of the open batch, if decided is set.
	ofBatch   *Statement[F]
	decided   bool
	onBackend bool // the backend's unnamed statement is the accepted one
}

// Accepted returns the statement, and the body of the Parse message that makes it.
func (u *Unnamed[F]) Accepted() (st *Statement[F], body []byte) { return u.accepted, u.body }

// Inspect is Accepted for a caller that has something to find in the text after all. It is nil if there is none.
func (u *Unnamed[F]) Inspect() *Statement[F] {
	if u.accepted == nil && len(u.body) > 0 {
		text, types, _ := wire.CutString(u.body[1:])
		u.accepted = &Statement[F]{Text: string(text), Types: string(types)}
	}
	return u.accepted
}

// OfBatch returns the statement that the open batch has decided on, if it has.
func (u *Unnamed[F]) OfBatch() (st *Statement[F], decided bool) { return u.ofBatch, u.decided }

// Decide records that the backend will have st, if all that was sent succeeds.
func (u *Unnamed[F]) Decide(st *Statement[F]) { u.ofBatch, u.decided = st, true }

// EndBatch follows a Sync or a simple query that is sent.
func (u *Unnamed[F]) EndBatch() { u.ofBatch, u.decided = nil, false }

// InFlight returns the size of the messages that Sent has kept.
func (u *Unnamed[F]) InFlight() int { return u.inFlight.Len() }

// Kept returns the memory that the accepted statement takes.
func (u *Unnamed[F]) Kept() int {
	if u.accepted == nil {
		return cap(u.body)
	}
	return cap(u.body) + len(u.accepted.Text)
}

// Sent follows a Parse that is sent. Answered or Skipped must follow, in order, with the body's size.
func (u *Unnamed[F]) Sent(st *Statement[F], body []byte) {
	u.inFlight.Append(body)
	u.Decide(st)
}

// Answered follows ParseComplete.
func (u *Unnamed[F]) Answered(st *Statement[F], size int) {
	if cap(u.body) > 4*size+1024 {
		u.body = nil
	}
	u.body, u.accepted, u.onBackend = append(u.body[:0], u.inFlight.Bytes()[:size]...), st, true
	u.inFlight.Discard(size)
}

// Skipped follows a Parse that has failed or was skipped.
func (u *Unnamed[F]) Skipped(size int) { u.inFlight.Discard(size) }

// Drop follows whatever destroys the statement: a simple query, a Close, a Parse that fails.
func (u *Unnamed[F]) Drop() {
	u.body, u.accepted, u.onBackend = u.body[:0], nil, false
	if cap(u.body) > 1024 {
		u.body = nil
	}
}

// OnBackend reports whether the backend has the accepted statement.
func (u *Unnamed[F]) OnBackend() bool { return u.onBackend }

// SetOnBackend records that the backend has been given the accepted statement, or has lost it.
func (u *Unnamed[F]) SetOnBackend(has bool) { u.onBackend = has }
