package session

import (
	"bytes"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// FromBackend takes bytes from the session's backend.
func (s *Session) FromBackend(data []byte) {
	b := s.backend
	if b.unread.Len() == 0 {
		used := s.readReplies(b, data)
		b.unread.Append(data[used:])
	} else {
		b.unread.Append(data)
		b.unread.Discard(s.readReplies(b, b.unread.Bytes()))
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
	pending := b.Pending()
	return len(pending) > 0 && !pending[0].Hidden && (pending[0].Note.watch == nil || pending[0].Note.watch.ignoresRows())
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

func (s *Session) handleReply(kind byte, frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	switch pending := b.Pending(); {
	case kind == 'A':
		s.notifier.heardOnBackend(frame)
	case kind == 'S':
		name, rest, _ := wire.CutString(body)
		value, _, _ := wire.CutString(rest)
		b.parameters = b.parameters.With(string(name), string(value))
	case kind == 'E':
		s.handleError(frame)
	case len(pending) == 0 && kind == 'N':
		s.handleUnaskedNotice(frame)
	case len(pending) == 0 || kind == 'Z' && (len(body) != 1 || !pending[0].IsBoundary()):
		s.loseBackend(wire.Errorf("08P01", "Postgres sent an unexpected message of type %q", kind))
	default:
		s.handleAnswer(pending[0], kind, frame)
	}
}

// handleAnswer deals with a message of the reply to r.
func (s *Session) handleAnswer(r request, kind byte, frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	if r.Note.cached && kind == '2' {
		s.preparer.boundCached(r.Note)
	}
	if shown := frame; !r.Hidden && kind != 'Z' {
		if r.Note.watch != nil {
			shown = s.follow(r.Note.watch, frame)
		}
		if shown != nil {
			s.passReply(shown)
		}
	}
	switch {
	case kind == 'C' && bytes.HasPrefix(body, []byte("INSERT")):
		s.drew()
	case kind == 'G' && r.Kind == 'E':
		s.in.copy, s.in.hold = copying, holdButSync
	case kind == 'G':
		s.in.copy, s.in.hold = copying, holdAll
	case kind == '1' && r.Note.unnamed != 0:
		s.statements.Unnamed.Answered(r.Note.statement, r.Note.unnamed-1)
	}
	if r.EndsWith(kind) {
		b.Pop()
	}
	if r.Hooks != nil && r.Hooks.Reply != nil && kind != 'N' {
		r.Hooks.Reply(kind, body)
	}
	if kind == 'Z' && !r.Hidden {
		s.handleReady(r.Kind, body[0])
	}
}

func (s *Session) handleReady(request, status byte) {
	b, tx := s.backend, &s.tx
	if request == 'Q' {
		s.statements.Unnamed.Drop()
	}
	s.inbox.Leave(s.channels.Ready(status == txIdle, tx.hadError))
	tx.status, tx.hadError, tx.retries = status, false, 0
	if b.Boundaries() == 0 && !b.InBatch() {
		tx.unanswered = 0
	}
	if status == txIdle {
		s.Counts.Transactions++
	}
	switch {
	case s.phase != relaying:
	case status == txIdle && len(b.Pending()) == 0 && tx.batch == noBatch:
		s.phase, s.in.hold = settling, holdNone
		s.statements.ClosePortals()
	default:
		s.report(b.parameters)
		s.sendReady()
	}
}

func (s *Session) handleError(frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	switch {
	case hasField(frame, "VFATAL") || hasField(frame, "VPANIC"):
		s.handleFatal(frame)
		return
	case len(b.Pending()) == 0:
		s.passReply(frame)
		return
	case b.Pending()[0].Note.cached:
		s.preparer.cachedFailed(decodeError(body))
		return
	case s.in.guards > 0:
		s.guardFailed(decodeError(body))
		return
	}
	r := b.Pending()[0]
	if r.Hooks != nil && r.Hooks.Failure != nil {
		defer r.Hooks.Failure(decodeError(body))
	} else {
		s.passError(&r, frame)
	}
	// If COPY fails before it reads anything, the Sync that followed it counts after all.
	resync := s.in.copy == copyingSynced && decodeError(body).Code != "57014"
	s.in.copy = notCopying
	if r.IsBoundary() {
		return
	}
	if r.Note.unnamed != 0 {
		s.statements.Unnamed.Drop()
	}
	if b.Skip(s.skipped); b.Boundaries() == 0 {
		s.tx.begun, s.tx.batch, s.in.skip = true, max(s.tx.batch, batchOpen), skipUntilSync
		if r.Note.forQuery {
			s.in.skip = skipQuery
		}
		if resync && s.in.rest.remaining == 0 {
			s.endBatch()
		}
	}
}

// passError gives the client the error of r, which aborts its transaction.
func (s *Session) passError(r *request, frame []byte) {
	switch hinted, whole := s.withSequenceHint(frame), s.backend.reply.remaining == 0; {
	case whole && hinted != nil:
		s.pass(hinted)
	case r.Hooks != nil && r.Hooks.Substitute != nil:
		s.sendError("ERROR", r.Hooks.Substitute)
	case whole && r.Note.watch != nil:
		s.pass(r.Note.watch.edits.RestorePosition(frame))
	case whole && r.Kind != 'P' && r.Note.statement != nil:
		s.backend.mustClose = s.backend.mustClose || hasField(frame, "C26000") // a function has deallocated what the cache holds
		s.pass(rewrite.RestoreName(frame, r.Note.statement.Name))
	default:
		s.passReply(frame)
	}
	s.tx.hadError = true
	s.settings.MayUndo()
	if hasField(frame, "C42804") && bytes.Contains(frame, []byte("\x00Rplpgsql_")) {
		s.config.Catalog.Alter() // DDL that went past the proxy has left a stale plan
	}
	if w := r.Note.watch; w != nil && has(w.found, sqlscan.Lock, sqlscan.Unlock, sqlscan.UnlockAll) {
		s.pins.MayCreate(pins.Lock) // the error may have come between a call and its row
	}
	if r.Kind == 'Q' && r.Note.watch != nil {
		s.followError(r.Note.watch, decodeError(frame[wire.HeaderSize:]).Code)
	}
}
