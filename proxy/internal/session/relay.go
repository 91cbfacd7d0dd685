package session

import (
	"encoding/binary"

	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// end terminates a string in a message.
const end = "\x00"

// relay is all that a step needs to send, to wait or to fail: the client, its transaction, and both connections.
type relay struct {
	// Out holds the bytes for the client. The host writes and resets it after each call.
	Out bytepool.Queue
	// Counts go up; the host may reset them.
	Counts Counts

	host   Host
	config client.Config

	client  client.Client
	tx      txn.Transaction
	in      input.Input
	backend *Backend        // nil between transactions, unless something pins it
	inbox   *channels.Inbox // nil while the client listens on nothing

	// current is set while the backend is known to have every commit that a reader's transaction is owed.
	current bool

	phase   phase
	waiting outcome // forBackend or above, or else done
	// ending, once set, closes the client as soon as no transaction is open and nothing pins it.
	ending *ending
}

type phase uint8

const (
	starting phase = iota // the client awaits its first ReadyForQuery
	relaying
	settling // a transaction has ended, and its ReadyForQuery is held back
	leaving  // the client is gone; its backend is being cleaned
	finished
)

// outcome is what a step returns: that it is done, that it has failed, or what it waits for.
type outcome uint8

const (
	done outcome = iota
	// failed means that the client is closed, or that its message is to be answered with a refusal.
	failed
	forReplies
	forSocket
	// Nothing goes on until the one event that ends each of these.
	forBackend
	forReplay
	forFeed
	forCatalog
	forSignal
	forEnd // of the backend's connection, after its FATAL
)

// Counts are what a session has done.
type Counts struct {
	Queries, Transactions, Notifies uint32
	// Answered counts statements that have needed no backend; SettingsApplied, the backends that had others than the client.
	Answered, SettingsApplied, ReadBacks uint32
}

type ending struct {
	reason Reason
	err    error
}

// await suspends the session until the event that ends that wait.
func (s *relay) await(event outcome) outcome {
	s.waiting = event
	return event
}

// resume ends a wait, and reports whether it was for that event.
func (s *relay) resume(event outcome) bool {
	if s.waiting != event {
		return false
	}
	s.waiting = done
	return true
}

// Pinned says why the session keeps its backend between transactions, if it does.
func (s *relay) Pinned() string { return s.client.Pinned() }

func (s *relay) mustEnd() bool { return s.ending != nil && s.Pinned() == "" }

// fail makes err the answer to the message at hand.
func (s *relay) fail(err error) outcome {
	s.in.Refuse(err)
	return failed
}

func (s *relay) send(kind byte, parts ...string) {
	tail := s.Out.Tail()
	*tail = wire.Append(*tail, kind, parts...)
}

func (s *relay) sendError(severity string, err error) {
	tail := s.Out.Tail()
	*tail = wire.AppendError(*tail, severity, err)
}

func (s *relay) sendReady() {
	tail := s.Out.Tail()
	*tail = append(*tail, 'Z', 0, 0, 0, 5, s.tx.Status())
}

// pass sends bytes to the client, if there still is one.
func (s *relay) pass(data []byte) {
	if s.phase < leaving {
		s.Out.Append(data)
	}
}

// passReply passes on the current reply, with whatever is still to come of it.
func (s *relay) passReply(frame []byte) {
	s.pass(frame)
	s.backend.reply.forward = true
}

// report tells the client of the parameters that differ from what it knows.
func (s *relay) report(parameters settings.Set) {
	if s.client.Settings.Knows(parameters) {
		return
	}
	for name, value := range s.client.Settings.Report(parameters) {
		s.send('S', name, end, value, end)
		s.client.Told(name, value)
	}
}

// Withholds reports whether Out had better wait for the ReadyForQuery that is soon to follow, so that the client wakes once.
func (s *relay) Withholds() bool {
	return s.phase == settling && (s.waiting == forFeed || s.backend != nil) && s.Out.Len() < 4<<10
}

// drain is the step that waits for every reply, and spares the waiting message its other steps meanwhile.
func (s *relay) drain() outcome {
	if s.backend == nil || s.backend.drain() == done {
		s.tx.SetHold(txn.HoldNone)
		return done
	}
	s.tx.SetHold(txn.HoldAll)
	return forReplies
}

// drainEarlierBatches is the step after which the transaction status and the session's state are known.
func (s *relay) drainEarlierBatches() outcome {
	if s.backend.Boundaries() == 0 {
		return done
	}
	return s.drain()
}

// outsideTransaction reports whether the backend, once drained, is between transactions.
func (s *relay) outsideTransaction() bool { return s.tx.Status() == txn.Idle && !s.backend.InBatch() }

// ask runs statements of the proxy's own as one simple query.
func (s *relay) ask(statements []string, answered func(rows [][]string, err error)) outcome {
	s.backend.Ask(statements, answered)
	s.client.Statements.Unnamed.SetOnBackend(false)
	return s.drain()
}

// runFor runs statements that the message m needs, in the client's transaction
// if there is one. If they fail, so does m. The backend must be drained.
func (s *relay) runFor(m *input.Message, statements []string, succeeded func(rows [][]string)) outcome {
	if s.outsideTransaction() {
		return s.ask(statements, func(rows [][]string, err error) {
			if err != nil {
				s.in.Refuse(err)
			} else {
				succeeded(rows)
			}
		})
	}
	var rows [][]string
	s.backend.Inline(statements, noteFor(m), pipeline.Collecting(&rows), func() { succeeded(rows) })
	s.tx.Begin()
	return s.drain()
}

func (s *relay) forward(m *input.Message, r request) outcome {
	s.backend.Out.Append(m.Frame)
	return s.forwarded(m.Kind, r)
}

// forwardBind forwards a Bind with another statement's name.
func (s *relay) forwardBind(m *input.Message, portal []byte, serverName string, rest []byte, r request) outcome {
	tail := s.backend.Out.Tail()
	size := 4 + len(portal) + 1 + len(serverName) + 1 + len(rest) + m.Size - len(m.Frame)
	*tail = binary.BigEndian.AppendUint32(append(*tail, 'B'), uint32(size))
	*tail = append(append(*tail, portal...), 0)
	*tail = append(append(*tail, serverName...), 0)
	*tail = append(*tail, rest...)
	return s.forwarded('B', r)
}

// forwarded records that a message of the client's is on its way.
func (s *relay) forwarded(kind byte, r request) outcome {
	r.Kind = kind
	s.backend.Expect(r)
	s.backend.heard = false
	s.inbox.Outdate()
	s.in.Forward(true)
	s.tx.Sent(kind)
	if r.IsBoundary() {
		s.client.Statements.Unnamed.EndBatch()
	}
	return done
}

// skipped follows a request that an error has voided.
func (s *relay) skipped(r *request) {
	if r.Note.unnamed != 0 {
		s.client.Statements.Unnamed.Skipped(r.Note.unnamed - 1)
	}
}

// count precedes a query or an Execute.
func (s *relay) count(found *sqlscan.Result) {
	s.Counts.Queries++
	if found != nil {
		s.Counts.Notifies += uint32(found.Notifies)
	}
	s.tx.Runs(found)
}

// endBatch answers with ReadyForQuery, as a Sync does.
func (s *relay) endBatch() outcome {
	if s.backend == nil || !s.tx.Begun() {
		s.tx.Synced()
		s.phase = settling
		return done
	}
	s.backend.Send('S')
	s.forwarded('S', request{})
	s.in.Forward(false)
	if s.tx.Hold() != txn.HoldNone {
		s.tx.SetHold(txn.HoldAll)
	}
	return done
}

// refuse answers m with its refusal, which aborts the transaction like any other error.
func (s *relay) refuse(m *input.Message) outcome {
	if s.in.Guarded() && s.drain() != done {
		return forReplies
	}
	switch err := s.in.Refusal(); {
	case s.tx.Moving():
		return s.disconnect(StateLost, err) // there is no transaction that could abort
	case s.tx.Begun():
		s.backend.SendParse(pgtext.Hidden+"refusal", "pgherald refused a statement", "")
		s.forwarded('P', request{Hooks: &pipeline.Hooks{Substitute: err}})
		s.in.Forward(false)
	default:
		s.sendError("ERROR", err)
		s.tx.Refused()
	}
	if m.IsQuery() {
		return s.endBatch()
	}
	return done
}

// checkSettings follows a change of the client's settings.
func (s *relay) checkSettings(before settings.Set) {
	const most = 2 * settings.MaxChanges
	now := s.client.Settings.Current()
	if now == before && s.phase != starting {
		return
	}
	if s.config.ReadOnly && now.Get("default_transaction_read_only") == "off" { // the work of a function
		s.disconnect(StateLost, errWritesLater)
	} else if now.Len() > most || len(now.Key()) > settings.MaxBytes {
		s.disconnect(StateLost, wire.Errorf("54000", "too many settings: a client may have %d, of %d MiB in all", most, settings.MaxBytes>>20))
	} else if err := client.CheckOnLoss(now); err != nil && now.Get(client.OnLoss) != before.Get(client.OnLoss) && s.phase != starting {
		s.sendError("WARNING", err)
	}
}

// disconnect closes the client. What becomes of its backend is up to leave.
func (s *relay) disconnect(reason Reason, err error) outcome {
	if s.phase >= leaving {
		return failed
	}
	// In the middle of another message an error would be read as part of it.
	if b := s.backend; err != nil && (b == nil || b.reply.remaining == 0 || !b.reply.forward) {
		s.sendError("FATAL", err)
	}
	s.closeInbox()
	if s.waiting == forReplay {
		s.host.StopWaiting()
	}
	if s.waiting != forBackend || s.host.StopWaiting() {
		s.waiting = done
	}
	s.phase = leaving
	s.client.AnnounceDDL()
	s.host.Disconnect(reason, err)
	return failed
}

func (s *relay) closeInbox() {
	if s.inbox != nil {
		s.inbox.Close()
		s.inbox = nil
	}
}

// mustSettle reports whether the next ReadyForQuery outside a transaction has work to do, for which the backend must be quiet.
func (s *relay) mustSettle() bool {
	return s.inbox != nil || s.config.ReadOnly || s.client.MustReadBack() || s.tx.Effects() != 0 || s.tx.ChangesStatements() ||
		s.backend.Listens() || s.backend.cancels > 0
}
