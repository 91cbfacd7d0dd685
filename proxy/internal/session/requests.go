package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// forwarder takes each of the client's messages through the steps that it needs, and sends or answers it.
type forwarder struct {
	*relay
	notifier notifier
	preparer preparer
	signal   signal
	// placedOn is the backend that has been found to suit the message at hand, whose first steps have imprinted it since.
	placedOn *Backend
	// refreshed is set once the backend's catalog caches have been brought up to date for that message.
	refreshed bool
	// replayed is set once a reader's backend is current for that message, and endsTransaction if the next needs that again.
	replayed, endsTransaction bool
}

// maxExpected bounds the messages in flight on one backend.
const maxExpected = 8192

// fairShare is how many batches a client may pipeline on one backend before it lets waiting clients have a turn.
const fairShare = 16

// mustWait reports whether m may not join the messages in flight.
func (s *forwarder) mustWait(m *input.Message) bool {
	b, hold := s.backend, s.tx.Hold()
	switch {
	case b == nil:
		return false
	case hold == txn.HoldAll, hold == txn.HoldButSync && m.Kind != 'S', len(b.Pending()) >= maxExpected:
		return true
	case s.in.Guarded() && (b.Boundaries() > 0 || !m.Whole() || s.in.GuardedBytes() > input.SmallWindow):
		return true
	case b.Boundaries() == 0:
		return false
	}
	return s.mustSettle() || !s.tx.InBatch() && (s.mustEnd() || s.tx.Batches() >= fairShare && s.host.Contended())
}

// handle deals with a message. If it is not done, it sees the message again after the next event.
func (s *forwarder) handle(m *input.Message) outcome {
	if s.in.Copy() != input.NotCopying {
		return s.handleCopy(m)
	}
	if (m.Kind == 'X' || s.mustWait(m)) && s.drain() != done {
		return forReplies
	}
	switch {
	case m.Kind == 'X':
		return s.disconnect(ClientLeft, nil)
	case m.Kind == 'S':
		return s.handleSync(m)
	case s.tx.QueryFailed():
		return s.endBatch()
	case s.tx.Skipping(), m.Kind == 'd', m.Kind == 'c', m.Kind == 'f':
		return done
	case m.Kind == 'H' && m.Empty():
		if s.backend != nil {
			s.backend.Flush()
		}
		return done
	case s.in.Refusal() != nil:
		return s.refuse(m)
	}
	switch m.Kind {
	case 'Q':
		return s.handleQuery(m)
	case 'P':
		return s.handleParse(m)
	case 'B':
		return s.handleBind(m)
	case 'F':
		return s.handleFunctionCall(m)
	case 'H':
		return s.fail(wire.Errorf("08P01", "invalid message format"))
	}
	if o := s.begin(m, &ofEarlierMessage); o != done {
		return o
	}
	switch m.Kind {
	case 'D':
		return s.handleDescribe(m)
	case 'E':
		return s.handleExecute(m)
	}
	return s.handleClose(m)
}

// ofEarlierMessage stands for what a message does to a statement or portal, whose Parse or Bind has told the rest.
var ofEarlierMessage = sqlscan.Result{Count: 1, Configures: 1}

// consume follows a message that has been dealt with.
func (s *forwarder) consume(m *input.Message) {
	s.in.Consume(m)
	s.client.NextMessage()
	s.placedOn, s.refreshed, s.signal = nil, false, signal{}
	s.notifier.joined, s.preparer.uncached = false, false
	s.current = s.current && !s.endsTransaction
	s.replayed, s.endsTransaction = false, false
}

func (s *forwarder) handleSync(m *input.Message) outcome {
	if m.Empty() || s.tx.Skipping() || s.in.Refusal() != nil {
		return s.endBatch()
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{}) // it is malformed, and Postgres has the error for it
}

// handleCopy drops Sync and Flush, which Postgres would ignore or not depending
// on when the COPY fails; this way the number of replies is known.
func (s *forwarder) handleCopy(m *input.Message) outcome {
	switch m.Kind {
	case 'S':
		s.in.SetCopy(max(s.in.Copy(), input.CopyingSynced))
		return done
	case 'H':
		return done
	case 'X':
		return s.disconnect(ClientLeft, nil)
	case 'd':
		s.in.SetCopy(input.CopyingWithData)
	case 'c', 'f':
		s.in.SetCopy(input.NotCopying)
		s.backend.EndCopy()
	default:
		s.in.SetCopy(input.NotCopying)
		s.backend.Spoil() // Postgres ends the session
	}
	s.backend.Out.Append(m.Frame)
	s.in.Forward(true)
	return done
}

// prepareFor holds the steps that a backend needs before it can run what was found.
func (s *forwarder) prepareFor(m *input.Message, found *sqlscan.Result) outcome {
	const needNothing = sqlscan.SetsIdentity | sqlscan.SetsPath | sqlscan.RunsUnread | sqlscan.AsksForLock
	if found.Effects&^needNothing == 0 && len(found.Executes) == 0 && !s.client.NeedsWatch(found) {
		return done
	}
	if o := s.drainEarlierBatches(); o != done {
		return o
	}
	if o := s.preparer.materializeFor(m, found); o != done {
		return o
	}
	if o := s.discardForeignSequences(m, found); o != done {
		return o
	}
	if o := s.refreshCaches(m, found); o != done {
		return o
	}
	if o := s.notifier.loadChannels(m, found.Effects); o != done {
		return o
	}
	if s.client.HidesChannels(found) && (found.HiddenCall || len(found.Calls) == 0 || !m.Whole() && m.Kind == 'Q') {
		return s.fail(client.ErrHiddenChannels)
	}
	if found.Effects.Has(sqlscan.NeedsDatabaseAlone) {
		s.host.Announce(DatabaseWanted)
	}
	return done
}
