package session

import (
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// notifier has the steps that keep the feed in line with the client's channels, and deliver from it.
type notifier struct{ *relay }

// maxActions bounds the LISTEN, UNLISTEN and SAVEPOINT statements that one transaction is followed through.
const maxActions = 100_000

// lateBarrier is how long a client waits for a barrier with a backend that others want.
const lateBarrier = 20 * time.Millisecond

// join is the step that asks the feed for channels, or for a mere barrier.
func (s notifier) join(names []string) outcome {
	s.openInbox()
	if s.inbox.Join(names); s.backend != nil {
		s.host.WakeAfter(s.barrierPatience())
	}
	return s.await(forFeed)
}

func (s notifier) openInbox() {
	if s.inbox == nil {
		s.inbox = &channels.Inbox{Feed: s.host.Subscribe()}
	}
}

// barrierPatience doubles with each backend that is given up, so that a feed that is merely far away gets its turn.
func (s notifier) barrierPatience() time.Duration { return lateBarrier << min(s.tx.lateBarriers, 5) }

// yieldBackend lets other clients have the backend while this one waits for a barrier that is late.
func (s notifier) yieldBackend() {
	b := s.backend
	switch {
	case s.Pinned() != "" || len(b.Pending()) > 0 || b.cancels > 0:
	case s.tx.begun && (s.phase != settling || s.channels.Changed() && s.channels.Added()):
		// It has the client's transaction, or alone knows when its LISTEN has committed.
	case !s.host.Contended():
		s.host.WakeAfter(s.barrierPatience())
	case s.tx.begun:
		// Its process id must mean this client until the barrier has passed, so no other may use it.
		s.release(Discard)
	default:
		s.tx.lateBarriers++
		s.release(Reuse)
	}
}

// passed ends a join.
func (s notifier) passed(err error) {
	early := s.phase == relaying && s.channels.Changed() // the feed has channels whose LISTEN has yet to run
	if s.channels.Subscribed(s.inbox.Passed(err)); early {
		s.inbox.Postpone()
	}
	if s.backend != nil {
		// Whatever earlier clients sent from this backend is in the queue by now.
		s.inbox.SetOwn(s.backend.processID, s.processID)
		s.backend.heard = s.phase == settling && err == nil
	} else {
		s.inbox.SetOwn(0, 0)
	}
	s.waiting = done
}

// catchUp is the step that gives an idle client what was committed before its
// message came, as Postgres would have. It subscribes to names on the way.
func (s notifier) catchUp(names []string) outcome {
	if len(names) > 0 || s.inbox.NeedsBarrier() {
		return s.join(names)
	}
	return s.deliverDue()
}

// listens returns the channels that found listens on by name.
func listens(found *sqlscan.Result) (names []string) {
	for _, statement := range found.Statements {
		if statement.Kind == sqlscan.Listen && statement.Exact {
			names = append(names, statement.Name)
		}
	}
	return names
}

// subscribeAhead is the step that subscribes to channels before the statement
// that may commit their LISTEN is forwarded; afterwards would be too late.
func (s notifier) subscribeAhead(found *sqlscan.Result) outcome {
	names, commits := s.channels.Unsubscribed(listens(found)), has(found, sqlscan.Commit)
	switch {
	case s.in.joined:
		// If only the COMMIT's channels were refused, it still runs; settling tries again, or tells of the loss.
		// A standby refuses the LISTEN itself, in its place among the other statements.
		if err := s.inbox.TakeRefusal(); err != nil && len(names) > 0 && errorCode(err) != "25006" {
			return s.fail(err)
		}
		return done
	case s.channels.Actions() >= maxActions && has(found, sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll, sqlscan.Savepoint):
		return s.fail(wire.Errorf("54000", "a transaction may hold %d LISTEN, UNLISTEN and SAVEPOINT statements", maxActions))
	case len(names) == 0 && !commits:
		return done
	}
	pending := s.channels.Unsubscribed(slices.Concat(s.channels.Pending(), names))
	if err := s.channelLimit(len(pending)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if commits {
		names = pending
	}
	if len(names) == 0 {
		return done
	}
	if (s.in.guards > 0 || s.backend.Boundaries() > 0) && s.drain() != done {
		return forReplies
	}
	s.in.joined = true
	return s.join(names)
}

// loadChannels is the step that puts the client's channels on the backend,
// ahead of a statement that reads them or changes them unseen.
func (s notifier) loadChannels(m *message, effects sqlscan.Effects) outcome {
	if !effects.Has(sqlscan.ListensOpaquely|sqlscan.ReadsChannels) || s.channels.LoadPending() || s.stillFailed() {
		return done
	}
	if o := s.drain(); o != done {
		return o
	}
	outside := s.outsideTransaction()
	if !outside && !effects.Has(sqlscan.ListensOpaquely) {
		return done // a LISTEN would not show before the commit
	}
	s.backend.listens, s.tx.begun = true, true
	return s.runFor(m, s.channels.LoadSQL(s.scanner.encodings), func() {
		if s.channels.Follow(channels.Load, ""); outside {
			s.channels.Follow(channels.Commit, "")
		}
	})
}

func (s notifier) heardOnBackend(frame []byte) {
	if b := s.backend; b.listens {
		s.tx.hear().Hear(frame, b.reply.remaining == 0, b.processID, s.processID)
	} else {
		b.listens = true
		s.host.Announce(HiddenListen)
	}
}

// settleChannels holds the steps after which the feed has exactly the client's
// channels, the backend has none, and what is due is known.
func (s notifier) settleChannels() outcome {
	if s.channels.Changed() && s.tx.hear().Stage() == channels.Undecided {
		if o := s.subscribeMissing(); o != done {
			return o
		}
	}
	if s.inbox.NeedsBarrier() {
		return s.join(nil)
	}
	if s.channels.Changed() {
		if o := s.handOver(); o != done {
			return o
		}
	}
	s.channels.Establish()
	if b := s.backend; b != nil && b.listens {
		return s.ask([]string{"UNLISTEN *"}, func(_ [][]string, err error) { b.listens, b.mustClose = false, b.mustClose || err != nil })
	}
	return done
}

// subscribeMissing is the step that subscribes to channels that only the backend has heard so far.
func (s notifier) subscribeMissing() outcome {
	s.inbox.Leave(s.channels.Prune())
	missing := s.channels.Missing()
	if len(missing) == 0 {
		return done
	}
	err := s.channelLimit(0)
	if err == nil && s.tx.handover.Late() {
		err = s.inbox.TakeRefusal()
	}
	if err != nil {
		// The LISTEN has committed, so it is too late for an error; and a warning would leave the client deaf.
		return s.disconnect(NotificationsLost, err)
	}
	s.tx.handover.SetLate()
	return s.join(missing)
}

// handOver holds the steps of a channels.Handover. It follows a barrier.
func (s notifier) handOver() outcome {
	switch h := s.tx.handover; h.Stage() {
	case channels.Undecided:
		if s.channels.Added() && s.backend != nil && (h.Late() || s.inbox.Lag() > 0) {
			return s.join([]string{h.Begin()})
		}
	case channels.Joining:
		statements := append(settings.Unhindered(s.backend.parameters), h.Mark(&s.channels)...)
		return s.ask(statements, func([][]string, error) { s.inbox.Outdate() })
	case channels.Marked:
		h.Merge(&s.channels, s.inbox, s.scanner.encodings, !s.warnsOnLoss())
	}
	return done
}
