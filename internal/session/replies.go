package session

import (
	"bytes"
	"errors"
	"slices"

	"github.com/pgherald/pgherald/wire"
)

// FromBackend takes bytes from the session's backend.
func (s *Session) FromBackend(data []byte) {
	b := s.backend
	if b.in.Len() == 0 {
		used := s.readReplies(b, data)
		b.in.Append(data[used:])
	} else {
		b.in.Append(data)
		b.in.Discard(s.readReplies(b, b.in.Bytes()))
	}
	s.Advance()
}

// readReplies returns how many bytes it used.
func (s *Session) readReplies(b *Backend, data []byte) (used int) {
	for used < len(data) && s.backend == b {
		rest := data[used:]
		if b.reply.remaining > 0 {
			rest = rest[:min(len(rest), b.reply.remaining)]
			if b.reply.forward {
				s.pass(rest)
			}
			b.reply.remaining -= len(rest)
			used += len(rest)
			continue
		}
		if len(rest) < wire.HeaderSize {
			break
		}
		kind, size := wire.Header(rest)
		if size < wire.HeaderSize {
			s.loseBackend(wire.Errorf("08P01", "Postgres sent a message of invalid length"))
			break
		}
		if (kind == 'D' || kind == 'd') && b.forwardsRows() {
			b.reply = stream{rowsSize(rest, size), true}
			continue
		}
		if len(rest) < min(size, sqlWindow) {
			break
		}
		frame := rest[:min(size, sqlWindow)]
		b.reply = stream{remaining: size - len(frame)}
		s.handleReply(kind, frame)
		used += len(frame)
	}
	return used
}

func (b *Backend) forwardsRows() bool {
	pending := b.pending()
	return len(pending) > 0 && !pending[0].hidden && (pending[0].watch == nil || pending[0].watch.hiding == 0)
}

// rowsSize extends the size of the first row of data over the rows that follow it.
func rowsSize(data []byte, size int) int {
	for size+wire.HeaderSize <= len(data) {
		kind, next := wire.Header(data[size:])
		if kind != data[0] || next < wire.HeaderSize {
			break
		}
		size += next
	}
	return size
}

// pass sends bytes to the client, if there still is one.
func (s *Session) pass(data []byte) {
	if s.phase < leaving {
		s.Out.Append(data)
	}
}

// passReply passes on the current reply, with whatever is still to come of it.
func (s *Session) passReply(frame []byte) {
	s.pass(frame)
	s.backend.reply.forward = true
}

func (s *Session) handleReply(kind byte, frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	switch {
	case kind == 'A':
		s.heardOnBackend(frame)
		return
	case kind == 'S':
		name, rest, _ := wire.CutString(body)
		value, _, _ := wire.CutString(rest)
		b.setParameters(b.parameters.with(string(name), string(value)))
		return
	case kind == 'E':
		s.handleError(frame)
		return
	case len(b.pending()) == 0 && kind == 'N':
		s.handleUnaskedNotice(frame)
		return
	case len(b.pending()) == 0 || kind == 'Z' && (len(body) != 1 || !b.pending()[0].isBoundary()):
		s.loseBackend(wire.Errorf("08P01", "Postgres sent an unexpected message of type %q", kind))
		return
	}
	e := b.pending()[0]
	if !e.hidden && kind != 'Z' && (e.watch == nil || s.follow(e.watch, kind, body)) {
		s.passReply(frame)
	}
	if kind == 'C' && b.sequences.foreign && bytes.HasPrefix(body, []byte("INSERT")) {
		b.sequences.own = true
	}
	if kind == 'G' {
		s.copy, s.hold = copying, holdAll
		if e.kind == 'E' {
			s.hold = holdButSync
		}
	}
	if e.kind == 'P' && e.unnamed != 0 && kind == '1' {
		s.unnamedAnswered(&e, true)
	}
	if completes(e.kind, kind) {
		b.pop()
	}
	if e.hooks != nil && e.hooks.reply != nil && kind != 'N' {
		e.hooks.reply(kind, body)
	}
	if kind == 'Z' && !e.hidden {
		s.handleReady(&e, body[0])
	}
}

// completes reports whether a reply is the last to a request.
func completes(request, reply byte) bool {
	switch request {
	case 'P':
		return reply == '1'
	case 'B':
		return reply == '2'
	case 'C':
		return reply == '3'
	case 'D':
		return reply == 'T' || reply == 'n'
	case 'E':
		return reply == 'C' || reply == 'I' || reply == 's'
	}
	return reply == 'Z'
}

func (s *Session) handleReady(e *expectation, status byte) {
	b := s.backend
	if e.kind == 'Q' {
		s.forgetUnnamed()
	}
	s.status = status
	s.followStatus()
	s.failure, s.resetAll = false, s.resetAll && status == idle
	if b.boundaries == 0 && !b.inBatch {
		s.statementsChanged, s.mayCommit = false, false
	}
	if status == idle {
		s.Transactions++
	}
	switch {
	case s.phase != relaying:
	case status == idle && len(b.pending()) == 0 && !s.batchOpen:
		s.phase, s.hold, s.unnamedPortal, s.portals = settling, holdNone, nil, nil
	default:
		s.reportParameters()
		s.sendReady()
	}
}

func (s *Session) sendReady() {
	tail := s.Out.Tail()
	*tail = append(*tail, 'Z', 0, 0, 0, 5, s.status)
}

func (s *Session) handleError(frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	if bytes.Contains(body, []byte("\x00VFATAL\x00")) || bytes.Contains(body, []byte("\x00VPANIC\x00")) {
		s.handleFatal(frame)
		return
	}
	if len(b.pending()) == 0 {
		s.passReply(frame)
		return
	}
	e := b.pending()[0]
	switch {
	case e.hooks != nil && e.hooks.failure != nil:
		defer e.hooks.failure(decodeError(body))
	case e.hooks != nil && e.hooks.substitute != nil:
		s.sendError("ERROR", e.hooks.substitute)
	case b.reply.remaining == 0 && (e.renamed != "" || e.watch != nil):
		s.pass(s.translateError(&e, frame))
	default:
		s.passReply(frame)
	}
	if e.hooks == nil || e.hooks.failure == nil {
		s.failure, s.erred, s.resetAll = true, true, false
	}
	// If COPY fails before it reads anything, the Sync that followed it counts after all.
	resync := s.copy == copyingSynced && decodeError(body).Code != "57014"
	s.copy = notCopying
	if e.kind == 'Q' && e.watch != nil {
		s.followError(e.watch, decodeError(body).Code)
	}
	if e.isBoundary() {
		return
	}
	if e.kind == 'P' && e.unnamed != 0 {
		s.forgetUnnamed()
	}
	if s.skipToSync(); b.boundaries == 0 {
		s.busy, s.batchOpen, s.skip = true, true, skipUntilSync
		if e.forQuery {
			s.skip = skipQuery
		}
		if resync && s.request.remaining == 0 {
			s.endBatch()
		}
	}
}

// skipToSync drops the expectations that an error has voided, and takes back their effects, last first.
func (s *Session) skipToSync() {
	b := s.backend
	skipped := b.pending()
	if at := slices.IndexFunc(skipped, func(e expectation) bool { return e.kind == 'S' }); at >= 0 {
		skipped = skipped[:at]
	}
	for _, e := range slices.Backward(skipped) {
		if e.hooks != nil && e.hooks.undo != nil {
			e.hooks.undo()
		}
	}
	for range len(skipped) {
		if e := &b.pending()[0]; e.kind == 'P' && e.unnamed != 0 {
			s.unnamedAnswered(e, false)
		}
		b.pop()
	}
}

// errorCode returns the SQLSTATE of err, or nothing.
func errorCode(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}
