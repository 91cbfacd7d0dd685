package session

import (
	"github.com/pgherald/pgherald/internal/socket/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// A message is looked at once it is whole, or once its window is full; the rest is streamed.
const (
	smallWindow = 64 << 10
	sqlWindow   = 1 << 20 // for messages that carry SQL
)

// maxExpected bounds the messages in flight on one backend.
const maxExpected = 8192

// fairShare is how many batches a client may pipeline on one backend before it lets waiting clients have a turn.
const fairShare = 16

// stream is the rest of a message whose start has been dealt with.
type stream struct {
	remaining int
	forward   bool
}

// hold says which of the client's messages must wait until every reply has come.
type hold uint8

const (
	holdNone    hold = iota
	holdButSync      // the Sync that ends the current batch may pass
	holdAll
)

// skip says what happens to the client's messages after an error.
type skip uint8

const (
	skipNone      skip = iota
	skipUntilSync      // as in Postgres
	skipQuery          // the simple query at hand has failed, and is owed its ReadyForQuery
)

type copyState uint8

const (
	notCopying      copyState = iota
	copying                   // Postgres has asked for data
	copyingSynced             // and the client's Sync has been dropped, as Postgres would
	copyingWithData           // and has been sent some
)

// requests is the state of the client's side of the conversation.
type requests struct {
	in      bytepool.Queue
	request stream
	// scanned runs when the scanner has seen all of a streamed message, before its last bytes are forwarded.
	scanned   func()
	textEnded bool // the scanner has seen the end of that message's SQL
	ended     bool // nothing more will arrive
	blocked   bool // the first message of in waits for something other than its own bytes
	batchOpen bool // the client has sent extended-protocol messages and no Sync yet
	// syncFollows is set if a Sync is right behind the message at hand.
	syncFollows     bool
	executedInBatch bool
	hold            hold
	skip            skip
	copy            copyState
	// refusal, if set, is the answer to the first message of in.
	refusal error
}

// message is a client's message, or the start of a long one.
type message struct {
	kind  byte
	size  int // of all of it
	frame []byte
}

func (m *message) body() []byte  { return m.frame[wire.HeaderSize:] }
func (m *message) whole() bool   { return len(m.frame) == m.size }
func (m *message) isQuery() bool { return m.kind == 'Q' || m.kind == 'F' }

type verdict uint8

const (
	later verdict = iota // the message stays, and is tried again after the next event
	forwarded
	dropped
)

// readRequests returns how many bytes it used.
func (s *Session) readRequests(data []byte) (used int) {
	s.blocked = false
	for s.phase < leaving {
		rest := data[used:]
		if s.request.remaining > 0 {
			if len(rest) == 0 {
				break
			}
			used += s.streamRequest(rest)
			continue
		}
		ready := s.ready()
		if len(rest) < wire.HeaderSize || s.phase >= leaving {
			break
		}
		m := message{}
		m.kind, m.size = wire.Header(rest)
		if err := wire.CheckClientHeader(m.kind, m.size); err != nil {
			if s.blocked = !ready || s.copy == notCopying && !s.drain(); !s.blocked {
				s.disconnect(ProtocolViolation, wire.Errorf("08P01", "%v", err))
			}
			break
		}
		window := smallWindow
		if m.kind == 'Q' || m.kind == 'P' {
			window = sqlWindow
		}
		if len(rest) < min(m.size, window) {
			break
		}
		m.frame = rest[:min(m.size, window)]
		s.syncFollows = len(rest) > m.size && rest[m.size] == 'S'
		outcome := later
		if ready {
			outcome = s.handle(&m)
		}
		if outcome == later && ready && s.refusal != nil && s.phase == relaying && s.waiting == forNothing {
			outcome = s.handle(&m) // a step has refused it, and no event is to come
		}
		if outcome == later {
			s.blocked = true
			break
		}
		used += len(m.frame)
		s.request = stream{m.size - len(m.frame), outcome == forwarded}
		s.refusal, s.gatePassed = nil, false
	}
	return used
}

// ready finishes what precedes the client's next message.
func (s *Session) ready() bool {
	switch {
	case s.waiting != forNothing:
	case s.phase == starting:
		s.start()
	case s.phase == settling:
		s.settle()
	}
	return s.phase == relaying && s.waiting == forNothing
}

func (s *Session) streamRequest(data []byte) int {
	data = data[:min(len(data), s.request.remaining)]
	s.request.remaining -= len(data)
	if s.scanned != nil {
		s.scanPiece(data)
		if s.request.remaining == 0 {
			s.scanned()
			s.scanned = nil
		}
	}
	if s.request.forward {
		s.backend.Out.Append(data)
	}
	return len(data)
}

// drain is the step that waits for every reply, and spares the waiting message its other steps meanwhile.
func (s *Session) drain() bool {
	if s.backend == nil || s.backend.drained() {
		s.hold = holdNone
		return true
	}
	s.hold = holdAll
	return false
}

// drainEarlierBatches is the step after which the transaction status and the session's state are known.
func (s *Session) drainEarlierBatches() bool { return s.backend.boundaries == 0 || s.drain() }

func (s *Session) handle(m *message) verdict {
	if s.copy != notCopying {
		return s.handleCopy(m)
	}
	if b := s.backend; b != nil {
		held := s.hold == holdAll || s.hold == holdButSync && m.kind != 'S' || len(b.pending()) >= maxExpected ||
			b.boundaries > 0 && (s.mustSettle() || !s.batchOpen && (s.ending != nil || s.batches >= fairShare && s.host.Contended()))
		if held && !s.drain() {
			return later
		}
	}
	switch {
	case m.kind == 'X':
		if s.drain() {
			s.disconnect(ClientLeft, nil)
			return dropped
		}
		return later
	case m.kind == 'S':
		return s.handleSync(m)
	case s.skip == skipQuery:
		s.endBatch()
		return dropped
	case s.skip == skipUntilSync, m.kind == 'd', m.kind == 'c', m.kind == 'f':
		return dropped
	case m.kind == 'H':
		return s.handleFlush(m)
	case s.refusal != nil:
		return s.refuse(m, s.refusal)
	case m.kind == 'Q':
		return s.handleQuery(m)
	case m.kind == 'P':
		return s.handleParse(m)
	case !s.begin(m):
		return later
	}
	switch m.kind {
	case 'B':
		return s.handleBind(m)
	case 'D':
		return s.handleDescribe(m)
	case 'E':
		return s.handleExecute(m)
	case 'C':
		return s.handleClose(m)
	}
	return s.handleFunctionCall(m)
}

// begin is the step that makes a backend fit to run the client's messages.
func (s *Session) begin(m *message) bool {
	return s.acquire() && s.applySettings(m) && (s.busy || s.knowFunctions() && s.forgetForeignSequences(m) && s.catchUp(nil))
}

func (s *Session) forward(m *message, e expectation) verdict {
	s.backend.Out.Append(m.frame)
	return s.forwarded(m.kind, e)
}

// forwarded records that a message of the client's is on its way.
func (s *Session) forwarded(kind byte, e expectation) verdict {
	e.kind = kind
	s.backend.expect(e)
	s.busy, s.retries, s.barrier = true, 0, barrierDue
	if s.batchOpen = !e.isBoundary(); !s.batchOpen {
		s.unnamedInBatch, s.executedInBatch = false, false
		s.batches++
	}
	s.executedInBatch = s.executedInBatch || kind == 'E'
	return forwarded
}

func (s *Session) handleSync(m *message) verdict {
	if m.size > wire.HeaderSize && s.skip == skipNone { // malformed: Postgres has the error for it
		if !s.begin(m) && s.refusal == nil {
			return later
		}
		if s.refusal == nil {
			return s.forward(m, expectation{})
		}
	}
	s.endBatch()
	return dropped
}

// endBatch answers with ReadyForQuery, as a Sync does.
func (s *Session) endBatch() {
	s.skip = skipNone
	if b := s.backend; b != nil && s.busy {
		b.send('S')
		s.forwarded('S', expectation{})
		if s.hold != holdNone {
			s.hold = holdAll
		}
		return
	}
	s.batchOpen, s.phase = false, settling
}

func (s *Session) handleFlush(m *message) verdict {
	if m.size > wire.HeaderSize {
		return s.refuse(m, wire.Errorf("08P01", "invalid message format"))
	}
	if s.backend != nil {
		s.backend.drained()
	}
	return dropped
}

// refuse answers m with an error, which aborts the transaction like any other.
func (s *Session) refuse(m *message, err error) verdict {
	if s.busy {
		b := s.backend
		b.send('P', hiddenPrefix, "refusal", end, "pgherald refused a statement", end, noParameters)
		s.forwarded('P', expectation{hooks: &hooks{substitute: err}})
	} else {
		s.sendError("ERROR", err)
		s.batchOpen, s.skip = true, skipUntilSync
	}
	if m.isQuery() {
		s.endBatch()
	}
	return dropped
}

// handleCopy drops Sync and Flush, which Postgres would ignore or not depending
// on when the COPY fails; this way the number of replies is known.
func (s *Session) handleCopy(m *message) verdict {
	b := s.backend
	switch m.kind {
	case 'S':
		s.copy = max(s.copy, copyingSynced)
		return dropped
	case 'H':
		return dropped
	case 'X':
		s.disconnect(ClientLeft, nil)
		return dropped
	case 'd':
		s.copy = copyingWithData
	case 'c', 'f':
		s.copy, b.unflushed = notCopying, b.inBatch
	default:
		s.copy, b.doubtful = notCopying, true // Postgres ends the session
	}
	b.Out.Append(m.frame)
	return forwarded
}

func (s *Session) send(kind byte, parts ...string) {
	tail := s.Out.Tail()
	*tail = wire.Append(*tail, kind, parts...)
}

func (s *Session) sendError(severity string, err error) {
	tail := s.Out.Tail()
	*tail = wire.AppendError(*tail, severity, err)
}
