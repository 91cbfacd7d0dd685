package session

import (
	"cmp"
	"math"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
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
	s.backend = b
	s.inbox.Outdate()
	if s.last != (lease{b, b.leases}) {
		s.statements.Unnamed.SetOnBackend(false)
		if b.foreign = b.foreign || b.leases > 0; b.foreign {
			b.sequences = earlierClient
		} else {
			b.alterations = s.config.Catalog.Alterations()
		}
	}
	b.leases++
}

// guard sends what gives the backend this client's state and no other's, in the same write as the client's
// messages. If it fails, Postgres skips those up to their first Sync or Query, and they are played again.
func (s *relay) guard() {
	b, scrub, statements := s.backend, "", []string(nil)
	if b.foreign {
		for _, name := range b.cache.Names() {
			b.Close(name, nil)
			b.cache.SetNamed(name, nil)
		}
		view, alterations := s.scanner.view, s.config.Catalog.Alterations()
		switch {
		case b.edition == ranNothing:
		case s.config.Pool.Strict.Load() || view.State != catalog.Complete || view.Edition != b.edition:
			scrub = pins.Scrub
			b.scrubbed()
			b.edition = ranNothing
		case alterations != b.alterations || view.PrivatePlans:
			statements = append(statements, "DISCARD PLANS")
		}
		b.foreign, b.alterations = false, alterations
	}
	if b.sequences == earlierClient && s.config.Pool.readsSequences.Load() {
		statements, b.sequences = append(statements, discardSequences), thisClient
	}
	if wanted := s.settings.Current(); b.settings != wanted {
		s.Counts.SettingsApplied++
		statements, b.settings = append(statements, settings.Difference(b.settings, wanted)...), wanted
	}
	if scrub != "" || len(statements) > 0 {
		s.in.guards++
		s.statements.Unnamed.SetOnBackend(false)
		b.Guard(scrub, statements, pipeline.Then(s.in.confirm))
	}
}

// guardFailed gives up a backend that has run none of the client's messages, and tries them on another.
func (s *relay) guardFailed(err error) {
	b := s.backend
	b.Skip(s.skipped)
	if b.cancels > 0 && errorCode(err) == "57014" && s.phase == relaying {
		s.in.refusal = errCanceled
	}
	// The cause may be what an earlier client has left, such as a timeout.
	interrupted := errorCode(err)[:2] == "57" || errorCode(err) == "25P04"
	retry := (s.phase == starting || s.Pinned() == "") && (s.in.refusal != nil || s.tx.retries < maxRetries && (interrupted || b.leases > 1 && s.phase != starting))
	s.release(Discard)
	s.rewind()
	switch s.tx.retries++; {
	case retry:
	case s.phase == starting:
		s.disconnect(LoginFailed, err)
	default:
		s.disconnect(StateLost, errSettings(err))
	}
}

// rewind makes the messages that Postgres has skipped the next to be read.
func (s *relay) rewind() {
	s.in.rewind()
	s.tx.begun, s.tx.batch = false, noBatch
	s.statements.Unnamed.EndBatch()
}

// restoreSettings is the step that brings back those of the start-up packet, behind DISCARD ALL or a hidden RESET.
func (s *relay) restoreSettings(n note) outcome {
	b, wanted := s.backend, s.settings.Current()
	if b.settings == wanted {
		return done
	}
	if o := s.drain(); o != done {
		return o
	}
	statements := settings.Difference(b.settings, wanted)
	if b.settings = wanted; len(statements) == 0 {
		return done
	}
	// What dropped them has committed, and so must these, or the rest of the batch could undo them.
	b.Inline(statements, n, &pipeline.Hooks{Failure: func(err error) {
		b.mustClose = true
		s.disconnect(StateLost, errSettings(err))
	}}, func() {})
	b.Sync()
	return s.drain()
}

func (s *relay) release(fate Fate) {
	b := s.backend
	if fate == Reuse && (b.mustClose || b.unread.Len() > 0 || b.reply.remaining > 0 || b.Out.Len() > 0) {
		fate = Discard
	}
	if s.in.rest.remaining > 0 && s.in.rest.forward {
		fate, s.in.rest.forward = Abort, false // even a Terminate would be read as part of the message
	}
	if s.inbox != nil && (s.waiting != forFeed || fate == Reuse) { // or else FeedPassed does
		s.inbox.SetOwn(0, 0)
	}
	if s.config.Catalog.Peek().State == catalog.Unsure && b.edition != ranNothing {
		b.edition = 0
	}
	b.keptTurns, b.turns = 0, 0
	s.backend, s.last, s.in.guards = nil, lease{b, b.leases}, 0
	if b.foreign {
		s.last = lease{}
	}
	s.host.Release(fate)
}

func (s *relay) canChangeBackend() bool {
	return (s.phase == starting || s.phase == relaying && !s.tx.begun && s.Pinned() == "") && s.tx.retries < maxRetries
}

// handleFatal passes on all that a dying backend has to say, if the client is to die with it.
func (s *relay) handleFatal(frame []byte) {
	b, err := s.backend, decodeError(frame[wire.HeaderSize:])
	switch {
	case s.canChangeBackend() || s.phase >= leaving:
		s.loseBackend(err)
	case s.in.guards > 0:
		s.guardFailed(err)
	default:
		s.pass(frame)
		b.fatal, b.reply, s.tx.begun = err, stream{math.MaxInt, true}, true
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
		s.tx.retries++
		s.tx.begun = false
	} else {
		s.disconnect(BackendLost, cmp.Or(s.backend.fatal, err))
	}
	s.release(Discard)
}

// giveBack releases the backend after a transaction, at once or in a moment.
func (s *relay) giveBack() {
	b := s.backend
	if b.keptTurns == 0 || !s.config.Pool.readsSequences.Load() || b.mustClose || s.ending != nil || b.turns >= 4*fairShare && s.host.Contended() {
		s.release(Reuse)
		return
	}
	b.keptTurns--
	b.turns++
	if s.sequences&hasRead != 0 {
		s.host.WakeAfter(keptForReader)
	} else {
		s.host.WakeAfter(keptForOthers)
	}
}
