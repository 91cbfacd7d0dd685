package session

import (
	"encoding/binary"

	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// handleQuery deals with a simple query.
func (s *forwarder) handleQuery(m *message) outcome {
	text, rest, terminated := wire.CutString(m.body())
	if !terminated {
		text = rest
	}
	found := s.expand(s.scanner.scan(text, m.whole() || terminated))
	wellFormed := terminated && len(rest) == 0 && m.whole()
	if values, known := s.canAnswer(found, text); known && wellFormed {
		return s.answer(found, values)
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	// After an error in an open batch Postgres would skip the query, and send no ReadyForQuery.
	if (s.backend.InBatch() || !m.whole()) && s.drain() != done {
		return forReplies
	}
	// If a Query follows Execute without Sync, Postgres 18 can report that it is idle with the transaction still open.
	s.backend.mustClose = s.backend.mustClose || s.tx.batch == batchExecuted
	if found.Plain() && m.whole() {
		s.count(found)
		return s.forward(m, request{})
	}
	if !m.whole() && s.inbox != nil {
		found.Effects |= sqlscan.ListensOpaquely // the rest may, and then it is too late to load the channels
		found.Transparent = 0
	}
	if o := s.prepareFor(m, found); o != done {
		return o
	}
	if o := s.notifier.subscribeAhead(found); o != done {
		return o
	}
	s.count(found)
	if !m.whole() {
		return s.streamQuery(m)
	}
	var edits rewrite.Edits
	s.addFollowUps(&edits, found)
	if s.editChannels(&edits, found); edits.Empty() && !s.needsWatch(found) {
		s.expect(found)
		return s.forward(m, request{})
	}
	w := s.newWatch(found.Clone(), text)
	s.expect(found)
	if s.in.hold = holdAll; edits.Empty() || !wellFormed {
		return s.forward(m, request{Note: note{watch: w}})
	}
	w.edits = edits
	s.backend.Send('Q', w.edits.Apply(text, s.scanner.dialect.Encoding), end)
	return s.forwarded('Q', request{Note: note{watch: w}})
}

// streamQuery forwards a query that is too long to hold. Nothing can be sent ahead
// of it any more, or added to it, so what it turns out to change is read back.
func (s *forwarder) streamQuery(m *message) outcome {
	w := &watch{found: &sqlscan.Result{}}
	s.scanner.streamed = func(found *sqlscan.Result) {
		w.found = s.expand(found).Clone()
		if s.expect(w.found); has(w.found, sqlscan.Reset, sqlscan.SetDefault, sqlscan.ResetAll) {
			s.settings.MayChangeAny()
		}
	}
	s.in.hold = holdAll
	return s.forward(m, request{Note: note{watch: w}})
}

// handleFunctionCall deals with the message that drivers use for large objects, and that can call anything.
func (s *forwarder) handleFunctionCall(m *message) outcome {
	const setConfig, firstAdvisoryLock, lastAdvisoryLock, firstUserOID = 2078, 2880, 2892, 16384
	if s.backend.InBatch() && s.drain() != done {
		return forReplies
	}
	if len(m.body()) >= 4 {
		switch oid := binary.BigEndian.Uint32(m.body()); {
		case oid == setConfig || oid >= firstUserOID:
			s.expect(&sqlscan.Result{Effects: sqlscan.AnyCode | sqlscan.SetsUnknown})
		case oid >= firstAdvisoryLock && oid <= lastAdvisoryLock:
			s.expect(&sqlscan.Result{Effects: sqlscan.Locks})
		}
	}
	return s.forward(m, request{})
}
