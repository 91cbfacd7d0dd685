package session

import (
	"bytes"

	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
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
		if len(rest) < min(size, input.SQLWindow) {
			break
		}
		frame := rest[:min(size, input.SQLWindow)]
		b.reply = stream{remaining: size - len(frame)}
		s.handleReply(kind, frame)
		used += len(frame)
	}
	return used
}

func (b *Backend) forwardsRows() bool {
	pending := b.Pending()
	return len(pending) > 0 && !pending[0].Hidden && (pending[0].Note.watch == nil || pending[0].Note.watch.IgnoresRows())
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
		s.forwarder.notifier.heardOnBackend(frame)
	case kind == 'S':
		name, rest, _ := wire.CutString(body)
		value, _, _ := wire.CutString(rest)
		b.Reported(string(name), string(value))
	case kind == 'E':
		s.handleError(frame)
	case len(pending) == 0 && kind == 'N':
		s.handleUnaskedNotice(frame)
	case len(pending) == 0 || kind == 'Z' && (len(body) != 1 || !pending[0].IsBoundary()):
		s.loseBackend(wire.Errorf("08P01", "Postgres sent an unexpected message of type %q", kind))
	case pending[0].Kind == pipeline.Guard:
		if pending[0].EndsWith(kind) {
			b.Pop()
			s.in.Confirm()
		}
	default:
		s.handleAnswer(pending[0], kind, frame)
	}
}

// handleAnswer deals with a message of the reply to r.
func (s *Session) handleAnswer(r request, kind byte, frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	if r.Note.cached && kind == '2' {
		s.forwarder.preparer.boundCached(r.Note)
	}
	if shown := frame; !r.Hidden && kind != 'Z' {
		if r.Note.watch != nil {
			shown = s.client.Follow(r.Note.watch, frame)
		}
		if shown != nil {
			s.passReply(shown)
		}
	}
	switch {
	case kind == 'C' && bytes.HasPrefix(body, []byte("INSERT")):
		s.client.Inserted()
		b.Wrote()
	case kind == 'C' && (bytes.HasPrefix(body, []byte("UPDATE")) || bytes.HasPrefix(body, []byte("DELETE"))):
		b.Wrote()
	case kind == 'G' && r.Kind == 'E':
		s.in.SetCopy(input.Copying)
		s.tx.SetHold(txn.HoldButSync)
	case kind == 'G':
		s.in.SetCopy(input.Copying)
		s.tx.SetHold(txn.HoldAll)
	case kind == '1' && r.Note.unnamed != 0:
		s.client.Statements.Unnamed.Answered(r.Note.statement, r.Note.unnamed-1)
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
	b := s.backend
	if request == 'Q' {
		s.client.Statements.Unnamed.Drop()
	}
	afterError := s.tx.Ready(status, b.Boundaries() == 0 && !b.InBatch())
	s.inbox.Leave(s.client.Channels.Ready(status == txn.Idle, afterError))
	if status == txn.Idle {
		s.Counts.Transactions++
	}
	switch {
	case s.phase != relaying:
	case status == txn.Idle && len(b.Pending()) == 0 && !s.tx.InBatch():
		s.phase = settling
		s.tx.SetHold(txn.HoldNone)
		s.client.Statements.ClosePortals()
	default:
		s.report(b.Parameters())
		s.sendReady()
	}
}

func (s *Session) handleError(frame []byte) {
	b, body := s.backend, frame[wire.HeaderSize:]
	switch {
	case wire.HasField(frame, "VFATAL") || wire.HasField(frame, "VPANIC"):
		s.handleFatal(frame)
		return
	case len(b.Pending()) == 0:
		s.passReply(frame)
		return
	case b.Pending()[0].Note.cached:
		s.forwarder.preparer.cachedFailed(decodeError(body))
		return
	case s.in.Guarded():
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
	resync := s.in.Copy() == input.CopyingSynced && decodeError(body).Code != "57014"
	s.in.SetCopy(input.NotCopying)
	if r.IsBoundary() {
		return
	}
	if r.Note.unnamed != 0 {
		s.client.Statements.Unnamed.Drop()
	}
	b.Skip(s.skipped)
	if b.Boundaries() > 0 {
		return
	}
	s.tx.Failed(r.Note.forQuery)
	if resync && !s.in.Streaming() {
		s.endBatch()
	}
}

// passError gives the client the error of r, which aborts its transaction.
func (s *Session) passError(r *request, frame []byte) {
	code := decodeError(frame[wire.HeaderSize:]).Code
	switch hinted, whole := s.client.WithSequenceHint(frame), s.backend.reply.remaining == 0; {
	case whole && hinted != nil:
		s.pass(hinted)
	case r.Hooks != nil && r.Hooks.Substitute != nil:
		s.sendError("ERROR", r.Hooks.Substitute)
	case whole && r.Note.watch != nil:
		s.pass(r.Note.watch.RestorePosition(frame))
	case whole && r.Kind != 'P' && r.Note.statement != nil:
		if code == "26000" {
			s.backend.Spoil() // a function has deallocated what the cache holds
		}
		s.pass(rewrite.RestoreName(frame, r.Note.statement.Name))
	default:
		s.passReply(frame)
	}
	s.client.Erred(r.Note.watch, frame, code)
}
