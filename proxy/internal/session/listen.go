package session

import (
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// notifier has the steps that keep the feed in line with the client's channels, and deliver from it.
type notifier struct {
	*relay
	// joined is set once the channels of the message at hand have been asked for.
	joined bool
	// These last for a transaction. Few need a handover.
	lateBarriers uint8
	handover     *channels.Handover
}

func (s *notifier) hear() *channels.Handover {
	if s.handover == nil {
		s.handover = &channels.Handover{}
	}
	return s.handover
}

// settled follows the ReadyForQuery that ends a transaction.
func (s *notifier) settled() {
	s.lateBarriers, s.handover = 0, nil
	s.inbox.Outdate()
	if s.client.Channels.Len() == 0 {
		s.closeInbox()
	}
}

// open is the step before the first message of a transaction.
func (s *notifier) open(m *input.Message, found *sqlscan.Result) outcome {
	if m.Kind != 'Q' && found != nil && found.Has(sqlscan.Listen) {
		s.openInbox() // a feed that is silent is better found out before the batch holds the backend
	}
	if s.config.ReadOnly { // admitReader has caught up
		return done
	}
	if s.inbox != nil && s.backend.heard && m.Kind == 'Q' && found.Plain() && found.Count == 1 && !found.Begins && m.Whole() {
		// The barrier after it brings all that this one would, and still before its ReadyForQuery.
		s.markOwn()
		return done
	}
	return s.catchUp(nil)
}

// markOwn makes the backend's process id mean this client. All that earlier clients sent from it must be in the queue.
func (s *notifier) markOwn() {
	if s.inbox != nil && !s.config.ReadOnly {
		s.inbox.SetOwn(s.backend.Login().ProcessID, s.client.ProcessID())
	}
}

// maxActions bounds the LISTEN, UNLISTEN and SAVEPOINT statements that one transaction is followed through.
const maxActions = 100_000

// lateBarrier is how long a client waits for a barrier with a backend that others want.
const lateBarrier = 20 * time.Millisecond

// join is the step that asks the feed for channels, or for a mere barrier.
func (s *notifier) join(names []string) outcome {
	s.openInbox()
	s.inbox.Join(names)
	if s.backend != nil {
		s.host.WakeAfter(s.barrierPatience())
	}
	return s.await(forFeed)
}

func (s *notifier) openInbox() {
	if s.inbox == nil {
		s.inbox = &channels.Inbox{Feed: s.host.Subscribe()}
	}
}

// barrierPatience doubles with each backend that is given up, so that a feed that is merely far away gets its turn.
func (s *notifier) barrierPatience() time.Duration { return lateBarrier << s.lateBarriers }

// yieldBackend lets other clients have the backend while this one waits for a barrier that is late.
func (s *notifier) yieldBackend() {
	switch {
	case s.Pinned() != "" || !s.backend.quiet():
	case s.tx.Begun() && (s.phase != settling || s.client.Channels.Changed() && s.client.Channels.Added()):
		// It has the client's transaction, or alone knows when its LISTEN has committed.
	case !s.host.Contended():
		s.host.WakeAfter(s.barrierPatience())
	case s.tx.Begun():
		// Its process id must mean this client until the barrier has passed, so no other may use it.
		s.release(Discard)
	default:
		s.lateBarriers = min(s.lateBarriers+1, 5)
		s.release(Reuse)
	}
}

// passed ends a join.
func (s *notifier) passed(err error) {
	early := s.phase == relaying && s.client.Channels.Changed() // the feed has channels whose LISTEN has yet to run
	s.client.Channels.Subscribed(s.inbox.Passed(err))
	if early {
		s.inbox.Postpone()
	}
	if s.backend != nil {
		s.markOwn()
		s.backend.heard = s.phase == settling && err == nil
	} else {
		s.inbox.SetOwn(0, 0)
	}
}

// catchUp is the step that gives an idle client what was committed before its
// message came, as Postgres would have. It subscribes to names on the way.
func (s *notifier) catchUp(names []string) outcome {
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
func (s *notifier) subscribeAhead(found *sqlscan.Result) outcome {
	names, commits := s.client.Channels.Unsubscribed(listens(found)), found.Has(sqlscan.Commit)
	switch {
	case s.joined:
		// If only the COMMIT's channels were refused, it still runs; settling tries again, or tells of the loss.
		// A standby refuses the LISTEN itself, in its place among the other statements.
		if err := s.inbox.TakeRefusal(); err != nil && len(names) > 0 && errorCode(err) != "25006" {
			return s.fail(err)
		}
		return done
	case s.client.Channels.Actions() >= maxActions && found.Has(sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll, sqlscan.Savepoint):
		return s.fail(wire.Errorf("54000", "a transaction may hold %d LISTEN, UNLISTEN and SAVEPOINT statements", maxActions))
	case len(names) == 0 && !commits:
		return done
	}
	pending := s.client.Channels.Unsubscribed(slices.Concat(s.client.Channels.Pending(), names))
	if err := s.client.ChannelLimit(len(pending)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if commits {
		names = pending
	}
	if len(names) == 0 {
		return done
	}
	if (s.in.Guarded() || s.backend.Boundaries() > 0) && s.drain() != done {
		return forReplies
	}
	s.joined = true
	return s.join(names)
}

// loadChannels is the step that puts the client's channels on the backend,
// ahead of a statement that reads them or changes them unseen.
func (s *notifier) loadChannels(m *input.Message, effects sqlscan.Effects) outcome {
	if effects.Has(sqlscan.ListensOpaquely) {
		s.hear().SetLate() // even if a later LISTEN names the channel in time
	}
	if !effects.Has(sqlscan.ListensOpaquely|sqlscan.ReadsChannels) || s.client.Channels.LoadPending() || s.tx.StillAborted() {
		return done
	}
	if o := s.drain(); o != done || s.backend.Login().Standby {
		return o
	}
	outside := s.outsideTransaction()
	if !outside && !effects.Has(sqlscan.ListensOpaquely) {
		return done // a LISTEN would not show before the commit
	}
	s.backend.SetListens(true)
	s.tx.Begin()
	return s.runFor(m, s.client.Channels.LoadSQL(s.client.Encodings()), func([][]string) {
		s.client.Channels.Follow(channels.Load, "")
		if outside {
			s.client.Channels.Follow(channels.Commit, "")
		}
	})
}

func (s *notifier) heardOnBackend(frame []byte) {
	if b := s.backend; b.Listens() || s.client.Channels.Suspected() {
		s.hear().Hear(frame, b.reply.remaining == 0, b.Login().ProcessID, s.client.ProcessID())
	} else {
		b.SetListens(true)
		s.host.Announce(HiddenListen)
	}
}

// settleChannels holds the steps after which the feed has exactly the client's
// channels, the backend has none, and what is due is known.
func (s *notifier) settleChannels() outcome {
	if s.client.Channels.Changed() && s.hear().Stage() == channels.Undecided {
		if o := s.subscribeMissing(); o != done {
			return o
		}
	}
	if s.inbox.NeedsBarrier() {
		return s.join(nil)
	}
	if s.client.Channels.Changed() {
		if o := s.handOver(); o != done {
			return o
		}
	}
	s.client.Channels.Establish()
	if b := s.backend; b != nil && b.Listens() {
		return s.ask([]string{"UNLISTEN *"}, func(_ [][]string, err error) {
			b.SetListens(false)
			b.SpoilIf(err)
		})
	}
	return done
}

// subscribeMissing is the step that subscribes to channels that only the backend has heard so far.
func (s *notifier) subscribeMissing() outcome {
	s.inbox.Leave(s.client.Channels.Prune())
	missing := s.client.Channels.Missing()
	if len(missing) == 0 {
		return done
	}
	err := s.client.ChannelLimit(0)
	if err == nil && s.handover.Late() {
		err = s.inbox.TakeRefusal()
	}
	if err != nil {
		// The LISTEN has committed, so it is too late for an error; and a warning would leave the client deaf.
		return s.disconnect(NotificationsLost, err)
	}
	s.handover.SetLate()
	return s.join(missing)
}

// handOver holds the steps of a channels.Handover. It follows a barrier.
func (s *notifier) handOver() outcome {
	switch h := s.handover; h.Stage() {
	case channels.Undecided:
		if s.client.Channels.Added() && s.backend != nil && !s.backend.Login().Standby && (h.Late() || s.inbox.Lag() > 0) {
			return s.join([]string{h.Begin()})
		}
	case channels.Joining:
		statements := append(settings.Unhindered(s.backend.Parameters()), h.Mark(&s.client.Channels)...)
		return s.ask(statements, func([][]string, error) { s.inbox.Outdate() })
	case channels.Marked:
		h.Merge(&s.client.Channels, s.inbox, s.client.Encodings(), !s.client.WarnsOnLoss())
	}
	return done
}
