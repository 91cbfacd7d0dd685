package session

import (
	"encoding/binary"

	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// relay adds the client's connection and the lease of its backend: all that a step needs to send, to wait or to fail.
type relay struct {
	ledger
	// Out holds the bytes for the client. The host writes and resets it after each call.
	Out bytepool.Queue
	// Counts go up; the host may reset them.
	Counts Counts

	host      Host
	processID uint32
	phase     phase
	waiting   outcome // forBackend or above, or else done
	// ending, once set, closes the client as soon as no transaction is open and nothing pins it.
	ending *ending

	in    input
	last  lease           // of the previous backend
	inbox *channels.Inbox // nil while the client listens on nothing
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
	// failed means that the client is closed, or that its message is to be answered with input.refusal.
	failed
	forReplies
	forSocket
	// Nothing goes on until the one event that ends each of these.
	forBackend
	forFeed
	forCatalog
	forEnd // of the backend's connection, behind its FATAL
)

// maxRetries bounds how many backends, or read-backs, in a row may fail before the client is told.
const maxRetries = 3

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

func (s *relay) mustEnd() bool { return s.ending != nil && s.Pinned() == "" }

// fail makes err the answer to the message at hand.
func (s *relay) fail(err error) outcome {
	s.in.refusal = err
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
	*tail = append(*tail, 'Z', 0, 0, 0, 5, s.tx.status)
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
	if s.settings.Knows(parameters) {
		return
	}
	for name, value := range s.settings.Report(parameters) {
		s.send('S', name, end, value, end)
		switch c := &s.scanner; name {
		case "standard_conforming_strings":
			c.dialect.BackslashQuotes = value == "off"
		case "client_encoding":
			c.dialect.Encoding, c.encodings.Client = value, value
		case "server_encoding":
			c.encodings.Server = value
		}
	}
	s.scanner.dialect.Converted = s.scanner.encodings.Client != s.scanner.encodings.Server
}

// Withholds reports whether Out had better wait for the ReadyForQuery that is soon to follow, so that the client wakes once.
func (s *relay) Withholds() bool {
	return s.phase == settling && (s.waiting == forFeed || s.backend != nil) && s.Out.Len() < 4<<10
}

// drain is the step that waits for every reply, and spares the waiting message its other steps meanwhile.
func (s *relay) drain() outcome {
	if s.backend == nil || s.backend.drain() == done {
		s.in.hold = holdNone
		return done
	}
	s.in.hold = holdAll
	return forReplies
}

// drainEarlierBatches is the step after which the transaction status and the session's state are known.
func (s *relay) drainEarlierBatches() outcome {
	if s.backend.Boundaries() == 0 {
		return done
	}
	return s.drain()
}

func (s *relay) forward(m *message, r request) outcome {
	s.backend.Out.Append(m.frame)
	return s.forwarded(m.kind, r)
}

// forwardBind forwards a Bind with another statement's name.
func (s *relay) forwardBind(m *message, portal []byte, serverName string, rest []byte, r request) outcome {
	tail := s.backend.Out.Tail()
	size := 4 + len(portal) + 1 + len(serverName) + 1 + len(rest) + m.size - len(m.frame)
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
	s.inbox.Outdate()
	s.tx.begun, s.in.rest.forward, s.backend.heard = true, true, false
	switch {
	case r.IsBoundary():
		s.statements.Unnamed.EndBatch()
		s.tx.batch = noBatch
		s.tx.batches++
	case kind == 'E':
		s.tx.batch = batchExecuted
	default:
		s.tx.batch = max(s.tx.batch, batchOpen)
	}
	return done
}

func (s *relay) count(found *sqlscan.Result) {
	if s.Counts.Queries++; found != nil {
		s.Counts.Notifies += uint32(found.Notifies)
	}
	s.tx.mixed = s.tx.mixed || found == nil || !onlySets(found)
}

// endBatch answers with ReadyForQuery, as a Sync does.
func (s *relay) endBatch() outcome {
	s.in.skip = skipNone
	if s.backend == nil || !s.tx.begun {
		s.tx.batch, s.phase = noBatch, settling
		return done
	}
	s.backend.Send('S')
	s.forwarded('S', request{})
	if s.in.rest.forward = false; s.in.hold != holdNone {
		s.in.hold = holdAll
	}
	return done
}

// refuse answers m with its refusal, which aborts the transaction like any other error.
func (s *relay) refuse(m *message) outcome {
	if s.in.guards > 0 && s.drain() != done {
		return forReplies
	}
	if s.tx.begun {
		s.backend.Send('P', pgtext.Hidden, "refusal", end, "pgherald refused a statement", end, end, end)
		s.forwarded('P', request{Hooks: &pipeline.Hooks{Substitute: s.in.refusal}})
		s.in.rest.forward = false
	} else {
		s.sendError("ERROR", s.in.refusal)
		s.tx.batch, s.in.skip = batchOpen, skipUntilSync
	}
	if m.isQuery() {
		return s.endBatch()
	}
	return done
}

// checkSettings follows a change of the client's settings.
func (s *relay) checkSettings(before settings.Set) {
	now := s.settings.Current()
	if now.Len() > 2*settings.MaxChanges || len(now.Key()) > settings.MaxBytes {
		s.disconnect(StateLost, wire.Errorf("54000", "too many settings: a client may have %d, of %d MiB in all", 2*settings.MaxChanges, settings.MaxBytes>>20))
	} else if err := checkOnLoss(now); err != nil && now.Get(onLoss) != before.Get(onLoss) && s.phase != starting {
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
	if s.inbox != nil {
		s.inbox.Close()
		s.inbox = nil
	}
	if s.waiting != forBackend || s.host.StopWaiting() {
		s.waiting = done
	}
	s.phase = leaving
	s.announceDDL()
	s.host.Disconnect(reason, err)
	return failed
}

// mustSettle reports whether the next ReadyForQuery outside a transaction has work to do, for which the backend must be quiet.
func (s *relay) mustSettle() bool {
	return s.inbox != nil || s.mustReadBack() || s.tx.effects != 0 || s.tx.unanswered&changesStatements != 0 || s.backend.listens || s.backend.cancels > 0
}
