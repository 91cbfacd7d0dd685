package session

import (
	"encoding/binary"

	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// handleQuery deals with a simple query.
func (s *forwarder) handleQuery(m *input.Message) outcome {
	text, rest, terminated := wire.CutString(m.Body())
	if !terminated {
		text = rest
	}
	found := s.client.Expand(s.client.Scan(text, m.Whole() || terminated))
	wellFormed := terminated && len(rest) == 0 && m.Whole()
	// The empty query is that by which a listener checks its connection.
	if wellFormed && !s.tx.Begun() && !s.tx.Moving() && (found.Count > 0 || s.inbox != nil) {
		if w := s.client.CanAnswer(found, text); w != nil {
			return s.answer(found, w)
		}
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	// After an error in an open batch Postgres would skip the query, and send no ReadyForQuery.
	if (s.backend.InBatch() || !m.Whole()) && s.drain() != done {
		return forReplies
	}
	if s.tx.Executed() {
		s.backend.Spoil() // Postgres 18 can now report that it is idle with the transaction still open
	}
	if found.Plain() && m.Whole() {
		return s.forwardQuery(m, found, text)
	}
	if s.listensInLongQuery(m) && !s.backend.Login().Standby {
		found.Effects |= sqlscan.ListensOpaquely // the rest may, and then it is too late to load the channels
		found.Transparent = 0
	}
	if o := s.prepareFor(m, found); o != done {
		return o
	}
	if o := s.notifier.subscribeAhead(found); o != done {
		return o
	}
	if !m.Whole() {
		s.count(found)
		s.tx.SetHold(txn.HoldAll)
		return s.forward(m, request{Note: note{watch: s.client.WatchStream()}})
	}
	if o := s.sendSignal(m, found); o != done {
		return o
	}
	w, edited := s.client.WatchQuery(found, text, wellFormed)
	s.client.Expect(found)
	if w == nil {
		return s.forwardQuery(m, found, text)
	}
	s.count(found)
	s.tx.SetHold(txn.HoldAll)
	if edited == "" {
		return s.forward(m, s.watched(w))
	}
	s.backend.SendQuery(edited)
	return s.forwarded('Q', s.watched(w))
}

// forwardQuery forwards one whose reply needs no watch.
func (s *forwarder) forwardQuery(m *input.Message, found *sqlscan.Result, text []byte) outcome {
	if found.Configures > 0 {
		txn.Opens(&s.tx, text)
	}
	s.count(found)
	return s.forward(m, request{})
}

func (s *forwarder) watched(w *client.Watch) request {
	if s.signal.stage == signalSent {
		w.Signalled()
	}
	return request{Note: note{watch: w}}
}

// answer holds the steps of a query that needs no backend.
func (s *forwarder) answer(found *sqlscan.Result, w *client.Watch) outcome {
	c := &s.client
	names := c.Channels.Unsubscribed(listens(found))
	if err := s.inbox.TakeRefusal(); err != nil {
		return s.fail(err)
	}
	if err := c.ChannelLimit(len(names)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if o := s.notifier.catchUp(names); o != done {
		return o
	}
	before, tail := c.Settings.Current(), s.Out.Tail()
	*tail = c.Answer(*tail, w)
	if found.Has(sqlscan.Unlisten, sqlscan.UnlistenAll, sqlscan.DiscardAll) {
		s.inbox.Leave(c.Channels.Prune())
	}
	c.Channels.EstablishOnly(listens(found))
	parameters := c.Settings.Predict(before)
	s.checkSettings(before)
	if s.phase >= leaving {
		return failed
	}
	s.report(parameters)
	c.Statements.Unnamed.Drop()
	s.count(found)
	s.Counts.Answered += uint32(found.Count)
	return s.endBatch()
}

// handleFunctionCall deals with the message that drivers use for large objects, and that can call anything.
func (s *forwarder) handleFunctionCall(m *input.Message) outcome {
	const setConfig, firstAdvisoryLock, lastAdvisoryLock, firstUserOID = 2078, 2880, 2892, 16384
	if o := s.begin(m, nil); o != done {
		return o
	}
	if s.backend.InBatch() && s.drain() != done {
		return forReplies
	}
	if len(m.Body()) >= 4 {
		switch oid := binary.BigEndian.Uint32(m.Body()); {
		case oid == setConfig || oid >= firstUserOID:
			s.client.Expect(&sqlscan.Result{Effects: sqlscan.AnyCode | sqlscan.SetsUnknown | sqlscan.ComputesSQL})
		case oid >= firstAdvisoryLock && oid <= lastAdvisoryLock:
			s.client.Expect(&sqlscan.Result{Effects: sqlscan.Locks})
		}
	}
	return s.forward(m, request{})
}
