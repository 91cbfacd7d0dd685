// Package txn holds what lasts for one transaction of a client: from its first
// message to the ReadyForQuery outside a transaction block that has been settled.
//
// Each method that changes a Transaction is an event of the protocol.
package txn

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// The transaction states of ReadyForQuery.
const (
	Idle    = 'I'
	InBlock = 'T'
	Aborted = 'E'
)

// state is how far the client's messages have come. A batch is the extended-protocol messages since the last Sync.
type state uint8

const (
	fresh         state = iota // Postgres has been sent nothing
	batchAnswered              // and the proxy has answered the start of a batch
	batchRefused               // or has refused it; messages are skipped until Sync

	betweenBatches // Postgres has been sent something that the transaction rests on
	batchOpen
	batchExecuted // the open batch has had an Execute
	batchFailed   // messages are skipped until Sync, as in Postgres
	queryFailed   // what a simple query needed has failed, and the query is owed its ReadyForQuery
)

// Hold says which of the client's messages must wait until every reply has come.
type Hold uint8

// The holds.
const (
	HoldNone    Hold = iota
	HoldButSync      // the Sync that ends the current batch may pass
	HoldAll
)

// mobility says whether the transaction can still be started again on another backend.
type mobility uint8

const (
	movable mobility = iota // it has done nothing but BEGIN and SET
	moving
	rooted
)

// maxOpening bounds the text that is kept for a move.
const maxOpening = 1 << 10

// maxRetries bounds how many backends, or read-backs, in a row may fail before the client is told.
const maxRetries = 3

// Transaction is one client's current transaction. The zero value needs End.
type Transaction struct {
	state  state
	hold   Hold
	status byte // of the last ReadyForQuery

	hadError bool // since the last ReadyForQuery
	opened   bool // the open batch has run BEGIN
	mixed    bool // it has done more than SET and RESET
	// What the messages in flight may do, beyond their effects.
	changesStatements, endsBlock bool
	effects                      sqlscan.Effects // those that no part follows

	batches, retries int

	mobility mobility
	opening  []byte // the statements that it has run while it was movable
}

// End follows the ReadyForQuery that ends it.
func (t *Transaction) End() { *t = Transaction{status: Idle, opening: t.opening[:0]} }

// Status returns that of the last ReadyForQuery.
func (t *Transaction) Status() byte { return t.status }

// Begun reports whether Postgres has been sent something that it rests on.
func (t *Transaction) Begun() bool { return t.state >= betweenBatches }

// Fresh reports whether the client is between two transactions.
func (t *Transaction) Fresh() bool { return t.state == fresh && t.status == Idle }

// InBatch reports whether the client has yet to send a Sync.
func (t *Transaction) InBatch() bool { return t.state != fresh && t.state != betweenBatches }

// Executed reports whether the open batch has had an Execute, whose changes Postgres reports only at the Sync.
func (t *Transaction) Executed() bool { return t.state == batchExecuted }

// Skipping reports whether messages are dropped until the next Sync.
func (t *Transaction) Skipping() bool { return t.state == batchRefused || t.state >= batchFailed }

// QueryFailed reports whether the simple query at hand has failed before it was sent.
func (t *Transaction) QueryFailed() bool { return t.state == queryFailed }

// StillAborted reports whether it has failed and the open batch has run nothing that could end it.
func (t *Transaction) StillAborted() bool { return t.status == Aborted && !t.Executed() }

// InBlock reports whether BEGIN has run. Earlier batches must have been answered.
func (t *Transaction) InBlock() bool { return t.status != Idle || t.opened }

// Batches counts those that were sent.
func (t *Transaction) Batches() int { return t.batches }

// Begin records a message of the proxy's that the transaction rests on.
func (t *Transaction) Begin() {
	switch t.state {
	case fresh:
		t.state = betweenBatches
	case batchAnswered:
		t.state = batchOpen
	case batchRefused:
		t.state = batchFailed
	}
}

// Detach records that nothing on a backend matters to it any more.
func (t *Transaction) Detach() {
	if t.Begun() {
		t.state = fresh
	}
}

// Rewind records that Postgres has skipped its messages, which will be read again.
func (t *Transaction) Rewind() {
	t.Detach()
	t.hold, t.opened = HoldNone, false
	if t.mobility != moving {
		t.mobility, t.opening = movable, t.opening[:0]
	}
}

// Sent records a message of the client's that was forwarded.
func (t *Transaction) Sent(kind byte) {
	switch kind {
	case 'S', 'Q', 'F':
		t.state, t.opened = betweenBatches, false
		t.batches++
	case 'E':
		t.state = batchExecuted
	default:
		t.state = max(t.state, batchOpen)
	}
}

// Answered records a message of a batch that the proxy has answered.
func (t *Transaction) Answered() { t.state = batchAnswered }

// Refused records a message that the proxy has refused, before Postgres was sent any.
func (t *Transaction) Refused() { t.state = batchRefused }

// Synced records the end of a batch of which Postgres was sent nothing.
func (t *Transaction) Synced() { t.state = fresh }

// Failed records an error behind which Postgres skips to a Sync that has yet to be sent.
func (t *Transaction) Failed(inQuery bool) {
	t.state = batchFailed
	if inQuery {
		t.state = queryFailed
	}
}

// Erred records an error that the client has been given.
func (t *Transaction) Erred() { t.hadError, t.mobility = true, rooted }

// Ready records a ReadyForQuery, which is the last if nothing else is in flight. It reports whether an error came before it.
func (t *Transaction) Ready(status byte, last bool) (afterError bool) {
	afterError = t.hadError
	t.status, t.hadError, t.retries = status, false, 0
	if last {
		t.changesStatements, t.endsBlock = false, false
	}
	return afterError
}

// Hold returns which messages must wait.
func (t *Transaction) Hold() Hold { return t.hold }

// SetHold says which messages must wait from now on.
func (t *Transaction) SetHold(hold Hold) { t.hold = hold }

// Retry counts an attempt to get a backend or a read-back.
func (t *Transaction) Retry() { t.retries++ }

// Retried reports whether there was one.
func (t *Transaction) Retried() bool { return t.retries > 0 }

// MayRetry reports whether another is allowed.
func (t *Transaction) MayRetry() bool { return t.retries < maxRetries }

// GaveUp reports whether the last that is allowed has been made, and one more.
func (t *Transaction) GaveUp() bool { return t.retries > maxRetries }

// Runs records a statement that is about to run. Found is nil for one with nothing to find.
func (t *Transaction) Runs(found *sqlscan.Result) {
	t.mixed = t.mixed || found == nil || !OnlySets(found)
	t.opened = t.opened || found != nil && found.Begins
}

// Mixed reports whether it has done more than SET and RESET, so that a setting's value may be the work of unseen code.
func (t *Transaction) Mixed() bool { return t.mixed }

// OnlySets reports whether a text has nothing but SET and RESET for the session.
func OnlySets(found *sqlscan.Result) bool {
	for _, statement := range found.Statements {
		if statement.Kind < sqlscan.Set || statement.Kind > sqlscan.ResetAll {
			return false
		}
	}
	return found.Count == len(found.Statements)
}

// MayHave records effects that are dealt with when it has ended.
func (t *Transaction) MayHave(effects sqlscan.Effects) { t.effects |= effects }

// Dealt records that some of them have been.
func (t *Transaction) Dealt(effects sqlscan.Effects) { t.effects &^= effects }

// Effects returns the rest.
func (t *Transaction) Effects() sqlscan.Effects { return t.effects }

// MayChangeStatements records a message in flight that makes or drops a prepared statement.
func (t *Transaction) MayChangeStatements() { t.changesStatements = true }

// ChangesStatements reports whether there is one.
func (t *Transaction) ChangesStatements() bool { return t.changesStatements }

// MayEndBlock records a COMMIT or ROLLBACK in flight.
func (t *Transaction) MayEndBlock() { t.endsBlock = true }

// EndsBlock reports whether there is one.
func (t *Transaction) EndsBlock() bool { return t.endsBlock }

// Opens records a text that only begins or configures the transaction, and that a move runs again.
func Opens[T string | []byte](t *Transaction, text T) {
	switch {
	case t.mobility != movable:
	case len(t.opening)+len(text) > maxOpening:
		t.mobility = rooted
	default:
		t.opening = append(append(t.opening, text...), 0)
	}
}

// Root records a statement that could not run again.
func (t *Transaction) Root() { t.mobility = rooted }

// Movable reports whether it can still be started again on another backend, with nothing that the client could notice.
func (t *Transaction) Movable() bool { return t.mobility == movable && t.InBlock() }

// Move records that it has lost its backend, and that Opening must run on the next.
func (t *Transaction) Move() { t.state, t.status, t.mobility = fresh, InBlock, moving }

// Moving reports whether that has yet to happen.
func (t *Transaction) Moving() bool { return t.mobility == moving }

// Opening returns the query that starts it again. The line breaks end comments.
func (t *Transaction) Opening() string { return strings.ReplaceAll(string(t.opening), "\x00", "\n;") }

// Moved records that it has run.
func (t *Transaction) Moved() { t.mobility = movable }
