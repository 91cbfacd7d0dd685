package session

import (
	"cmp"
	"math"

	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/wire"
)

// acquire is the step that obtains a backend.
func (s *relay) acquire(want Want) outcome {
	if s.backend == nil {
		b := s.host.Acquire(want)
		if b == nil {
			return s.await(forBackend)
		}
		s.attach(b)
	}
	return done
}

func (s *relay) attach(b *Backend) {
	s.backend, s.current = b, true
	b.leases++
	s.client.Attach(&b.State)
	s.inbox.Outdate()
}

// guard sends what gives the backend this client's state and no other's, in the same write as the client's
// messages. If it fails, Postgres skips those up to their first Sync or Query, and they are played again.
func (s *relay) guard() {
	handover := s.client.TakeOver()
	for _, name := range handover.Close {
		s.backend.Close(name, nil)
	}
	if handover.SettingsDiffer {
		s.Counts.SettingsApplied++
	}
	if len(handover.Steps) > 0 {
		s.in.Guard()
		s.backend.cancelled = s.backend.cancels > 0
		s.backend.Guard(handover.Steps)
	}
}

// guardFailed gives up a backend that has run none of the client's messages, and tries them on another.
func (s *relay) guardFailed(err error) {
	b, code := s.backend, errorCode(err)
	b.Skip(s.skipped)
	if b.cancelled && code == "57014" && s.phase == relaying {
		s.in.Refuse(errCanceled)
	}
	// The cause may be what an earlier client has left: a timeout, or statements that computed SQL has dropped or made.
	leftOver := code[:2] == "57" || code == "25P04" || code == "26000" || code == "22P02" || b.leases > 1 && s.phase != starting
	retry := (s.phase == starting || s.Pinned() == "") && (s.in.Refusal() != nil || s.tx.MayRetry() && leftOver)
	s.release(Discard)
	s.rewind()
	s.tx.Retry()
	switch {
	case retry:
	case s.phase == starting:
		s.disconnect(LoginFailed, err)
	default:
		s.disconnect(StateLost, errSettings(err))
	}
}

// rewind makes the messages that Postgres has skipped the next to be read.
func (s *relay) rewind() {
	s.in.Rewind()
	s.client.NextMessage()
	s.tx.Rewind()
	s.client.Statements.Unnamed.EndBatch()
}

// restoreSettings is the step that brings back those of the start-up packet, after DISCARD ALL or a hidden RESET.
func (s *relay) restoreSettings(n note) outcome {
	b, wanted := s.backend, s.client.Settings.Current()
	if b.Settings() == wanted {
		return done
	}
	if o := s.drain(); o != done {
		return o
	}
	statements := settings.Difference(b.Settings(), wanted)
	b.HasSettings(wanted)
	if len(statements) == 0 {
		return done
	}
	// What dropped them has committed, and so must these, or the rest of the batch could undo them.
	b.Inline(statements, n, &pipeline.Hooks{Failure: func(err error) {
		b.Spoil()
		s.disconnect(StateLost, errSettings(err))
	}}, func() {})
	b.Sync()
	return s.drain()
}

func (s *relay) release(fate Fate) {
	b := s.backend
	if fate == Reuse && (b.Spoiled() || b.unread.Len() > 0 || b.reply.remaining > 0 || b.Out.Len() > 0) {
		fate = Discard
	}
	if s.in.Streaming() && s.in.Forwarding() {
		fate = Abort // even a Terminate would be read as part of the message
		s.in.Forward(false)
	}
	if s.inbox != nil && (s.waiting != forFeed || fate == Reuse) { // or else FeedPassed does
		s.inbox.SetOwn(0, 0)
	}
	s.client.Detach()
	s.backend, s.current = nil, false
	s.host.Release(fate)
}

func (s *relay) canChangeBackend() bool {
	return (s.phase == starting || s.phase == relaying && !s.tx.Begun() && s.Pinned() == "") && s.tx.MayRetry()
}

// handleFatal passes on all that a dying backend has to say, if the client is to die with it.
func (s *relay) handleFatal(frame []byte) {
	b, err := s.backend, decodeError(frame[wire.HeaderSize:])
	switch {
	case s.canChangeBackend() || s.phase >= leaving:
		s.loseBackend(err)
	case s.in.Guarded():
		s.guardFailed(err)
	default:
		s.pass(frame)
		b.fatal, b.reply = err, stream{math.MaxInt, true}
		s.tx.Begin()
		s.await(forEnd)
	}
}

// handleUnaskedNotice treats the warning by which a backend announces a crash as its end,
// so that no client is told that its connection terminates and then keeps it.
func (s *relay) handleUnaskedNotice(frame []byte) {
	err := decodeError(frame[wire.HeaderSize:])
	crashed := err.Code == "57P01" || err.Code == "57P02"
	if !crashed || !s.canChangeBackend() {
		s.passReply(frame)
	}
	if crashed {
		s.loseBackend(err)
	}
}

// loseBackend moves on to another backend if nothing of the client's was on this one.
func (s *relay) loseBackend(err error) {
	if s.canChangeBackend() {
		s.tx.Retry()
		s.tx.Detach()
	} else {
		s.disconnect(BackendLost, cmp.Or(s.backend.fatal, err))
	}
	s.in.Unguard()
	s.release(Discard)
}

// giveBack releases the backend after a transaction, at once or in a moment.
func (s *relay) giveBack() {
	if !s.backend.Spoiled() && s.ending == nil {
		if moment := s.client.KeepsForSequences(s.host); moment > 0 {
			s.host.WakeAfter(moment)
			return
		}
	}
	s.release(Reuse)
}
