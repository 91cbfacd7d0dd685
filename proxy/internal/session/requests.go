package session

import (
	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// forwarder takes each of the client's messages through the steps that it needs, and sends or answers it.
type forwarder struct {
	*relay
	notifier notifier
	preparer preparer
}

// maxExpected bounds the messages in flight on one backend.
const maxExpected = 8192

// fairShare is how many batches a client may pipeline on one backend before it lets waiting clients have a turn.
const fairShare = 16

// mustWait reports whether m may not join the messages in flight.
func (s *forwarder) mustWait(m *message) bool {
	b, in := s.backend, &s.in
	switch {
	case b == nil:
		return false
	case in.hold == holdAll, in.hold == holdButSync && m.kind != 'S', len(b.Pending()) >= maxExpected:
		return true
	case in.guards > 0 && (b.Boundaries() > 0 || !m.whole() || in.sent.Len() > smallWindow):
		return true
	case b.Boundaries() == 0:
		return false
	}
	return s.mustSettle() || s.tx.batch == noBatch && (s.mustEnd() || s.tx.batches >= fairShare && s.host.Contended())
}

// handle deals with a message. If it is not done, it sees the message again after the next event.
func (s *forwarder) handle(m *message) outcome {
	if s.in.copy != notCopying {
		return s.handleCopy(m)
	}
	if (m.kind == 'X' || s.mustWait(m)) && s.drain() != done {
		return forReplies
	}
	switch {
	case m.kind == 'X':
		return s.disconnect(ClientLeft, nil)
	case m.kind == 'S':
		return s.handleSync(m)
	case s.in.skip == skipQuery:
		return s.endBatch()
	case s.in.skip == skipUntilSync, m.kind == 'd', m.kind == 'c', m.kind == 'f':
		return done
	case m.kind == 'H' && m.size == wire.HeaderSize:
		if s.backend != nil {
			s.backend.Flush()
		}
		return done
	case s.in.refusal != nil:
		return s.refuse(m)
	}
	switch m.kind {
	case 'Q':
		return s.handleQuery(m)
	case 'P':
		return s.handleParse(m)
	case 'B':
		return s.handleBind(m)
	case 'H':
		return s.fail(wire.Errorf("08P01", "invalid message format"))
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	switch m.kind {
	case 'D':
		return s.handleDescribe(m)
	case 'E':
		return s.handleExecute(m)
	case 'C':
		return s.handleClose(m)
	}
	return s.handleFunctionCall(m)
}

func (s *forwarder) handleSync(m *message) outcome {
	if m.size == wire.HeaderSize || s.in.skip != skipNone || s.in.refusal != nil {
		return s.endBatch()
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{}) // it is malformed, and Postgres has the error for it
}

// handleCopy drops Sync and Flush, which Postgres would ignore or not depending
// on when the COPY fails; this way the number of replies is known.
func (s *forwarder) handleCopy(m *message) outcome {
	b, in := s.backend, &s.in
	switch m.kind {
	case 'S':
		in.copy = max(in.copy, copyingSynced)
		return done
	case 'H':
		return done
	case 'X':
		return s.disconnect(ClientLeft, nil)
	case 'd':
		in.copy = copyingWithData
	case 'c', 'f':
		in.copy = notCopying
		b.EndCopy()
	default:
		in.copy, b.mustClose = notCopying, true // Postgres ends the session
	}
	b.Out.Append(m.frame)
	in.rest.forward = true
	return done
}

// begin holds the steps that make a backend fit to run m. Found is what m may do, or nil if it has no text.
func (s *forwarder) begin(m *message, found *sqlscan.Result) outcome {
	if o := s.consultCatalog(); o != done {
		return o
	}
	if s.tx.begun {
		return s.restoreSettings(m.note())
	}
	if o := s.acquire(Want{Last: s.last != lease{}, Tag: s.settings.Current()}); o != done {
		return o
	}
	wantsTempBuffers := found != nil && found.Effects.Has(sqlscan.SetsTempBuffers) || s.backend.settings != s.settings.Current() && s.settings.Traits().TempBuffers
	if wantsTempBuffers && s.backend.usedTemp && s.Pinned() == "" {
		s.release(Discard) // temp_buffers can no longer be set on it
		return s.begin(m, found)
	}
	if m.kind != 'Q' && found != nil && has(found, sqlscan.Listen) {
		s.notifier.openInbox() // a feed that is silent is better found out before the batch holds the backend
	}
	if s.inbox != nil && s.backend.heard && m.kind == 'Q' && found.Plain() && found.Count == 1 && !found.Begins && m.whole() {
		// The barrier behind it brings all that this one would, and still ahead of its ReadyForQuery.
		s.inbox.SetOwn(s.backend.processID, s.processID)
	} else if o := s.notifier.catchUp(nil); o != done {
		return o
	}
	s.guard()
	if s.backend.edition = min(s.backend.edition, s.scanner.view.Edition); s.in.guards > 0 && !m.whole() {
		return s.drain()
	}
	return done
}

// consultCatalog is the step that waits for a catalog that has been resting.
func (s *forwarder) consultCatalog() outcome {
	if s.config.Catalog.View(); s.scanner.view.State != catalog.Resting {
		return done
	}
	s.host.AwaitCatalog()
	return s.await(forCatalog)
}

// prepareFor holds the steps that a backend needs before it can run what was found.
func (s *forwarder) prepareFor(m *message, found *sqlscan.Result) outcome {
	if found.Effects == 0 && len(found.Executes) == 0 && !s.needsWatch(found) {
		return done
	}
	if o := s.drainEarlierBatches(); o != done {
		return o
	}
	if o := s.preparer.materializeFor(m, found); o != done {
		return o
	}
	if found.Effects.Has(sqlscan.ReadsSequences) {
		if o := s.readSequences(m); o != done {
			return o
		}
	}
	if o := s.notifier.loadChannels(m, found.Effects); o != done {
		return o
	}
	if s.hidesChannels(found) && (found.HiddenCall || len(found.Calls) == 0 || !m.whole() && m.kind == 'Q') {
		return s.fail(errHiddenChannels)
	}
	return done
}

// readSequences is the step ahead of a statement that reads one. The pool's first has had no guard for that.
func (s *forwarder) readSequences(m *message) outcome {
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
