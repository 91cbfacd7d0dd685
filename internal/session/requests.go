package session

import (
	"github.com/pgherald/pgherald/internal/pgtext"
	"github.com/pgherald/pgherald/internal/session/pipeline"
	"github.com/pgherald/pgherald/wire"
)

// maxExpected bounds the messages in flight on one backend.
const maxExpected = 8192

// fairShare is how many batches a client may pipeline on one backend before it lets waiting clients have a turn.
const fairShare = 16

// readRequests returns how many bytes it used.
func (s *Session) readRequests(data []byte) (used int) {
	in := &s.in
	in.blocked = false
	s.followCatalog()
	for s.phase < leaving {
		rest := data[used:]
		if in.rest.remaining > 0 {
			if len(rest) == 0 {
				break
			}
			used += s.streamRequest(rest)
			continue
		}
		o := s.proceed()
		if len(rest) < wire.HeaderSize || s.phase >= leaving {
			break
		}
		if err := wire.CheckClientHeader(wire.Header(rest)); err != nil {
			if in.blocked = o != done || in.copy == notCopying && s.drain() != done; !in.blocked {
				s.disconnect(ProtocolViolation, wire.Errorf("08P01", "%v", err))
			}
			break
		}
		m, enough := cutMessage(rest)
		if !enough {
			break
		}
		if in.rest.forward = false; o == done {
			o = s.handle(&m)
		}
		if o == failed && s.phase == relaying {
			o = s.handle(&m) // which now refuses it
		}
		if in.blocked = o != done; in.blocked {
			break
		}
		used += len(m.frame)
		in.consume(&m)
	}
	return used
}

func (s *Session) streamRequest(data []byte) int {
	rest := &s.in.rest
	data = data[:min(len(data), rest.remaining)]
	rest.remaining -= len(data)
	if s.scanner.stream(data, rest.remaining == 0); rest.forward {
		s.backend.Out.Append(data)
	}
	return len(data)
}

// drain is the step that waits for every reply, and spares the waiting message its other steps meanwhile.
func (s *Session) drain() outcome {
	if s.backend == nil || s.backend.drain() == done {
		s.in.hold = holdNone
		return done
	}
	s.in.hold = holdAll
	return forReplies
}

// drainEarlierBatches is the step after which the transaction status and the session's state are known.
func (s *Session) drainEarlierBatches() outcome {
	if s.backend.Boundaries() == 0 {
		return done
	}
	return s.drain()
}

// mustWait reports whether m may not join the messages in flight.
func (s *Session) mustWait(m *message) bool {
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
func (s *Session) handle(m *message) outcome {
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

func (s *Session) forward(m *message, r request) outcome {
	s.backend.Out.Append(m.frame)
	return s.forwarded(m.kind, r)
}

// forwarded records that a message of the client's is on its way.
func (s *Session) forwarded(kind byte, r request) outcome {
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

func (s *Session) handleSync(m *message) outcome {
	if m.size == wire.HeaderSize || s.in.skip != skipNone || s.in.refusal != nil {
		return s.endBatch()
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{}) // it is malformed, and Postgres has the error for it
}

// endBatch answers with ReadyForQuery, as a Sync does.
func (s *Session) endBatch() outcome {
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

// fail makes err the answer to the message at hand.
func (s *Session) fail(err error) outcome {
	s.in.refusal = err
	return failed
}

// refuse answers m with its refusal, which aborts the transaction like any other error.
func (s *Session) refuse(m *message) outcome {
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

// handleCopy drops Sync and Flush, which Postgres would ignore or not depending
// on when the COPY fails; this way the number of replies is known.
func (s *Session) handleCopy(m *message) outcome {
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

func (s *Session) send(kind byte, parts ...string) {
	tail := s.Out.Tail()
	*tail = wire.Append(*tail, kind, parts...)
}

func (s *Session) sendError(severity string, err error) {
	tail := s.Out.Tail()
	*tail = wire.AppendError(*tail, severity, err)
}
