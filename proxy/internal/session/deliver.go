package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
)

// mayDeliver reports whether Postgres would send a notification now.
func (s *notifier) mayDeliver() bool {
	if s.client.Channels.Changed() || s.tx.Status() != txn.Idle || s.isChoosing() {
		return false
	}
	// Between the end of a transaction and its barrier too, or a client could overflow on its own notifications.
	return !s.tx.Begun() || s.phase == settling && !s.client.MustReadBack() && (s.backend == nil || s.backend.reply.remaining == 0)
}

// deliver sends what can be sent, and deals with a loss that cannot wait for its turn.
func (s *notifier) deliver() {
	if s.inbox == nil {
		return
	}
	stall := channels.Busy
	if s.phase == settling || s.waiting == forFeed || s.tx.EndsBlock() || s.handover.HasHeard() {
		stall = channels.Flowing // the transaction is over or about to be, or it is the proxy that keeps the client waiting
	}
	delivers := s.mayDeliver()
	if delivers {
		stall = channels.Flowing
		if s.sendNotifications(true) == forSocket {
			stall = channels.SocketFull
		}
	}
	if s.inbox != nil && (!delivers || stall != channels.Flowing) && !s.client.WarnsOnLoss() {
		s.lose(s.inbox.Loss())
	}
	if s.inbox != nil {
		s.inbox.Stalled(stall)
	}
}

// deliverDue is the step that sends what must precede the next reply.
func (s *notifier) deliverDue() outcome {
	if !s.inbox.Due() {
		return done
	}
	return s.sendNotifications(false)
}

// sendNotifications is the step that sends all there is, or what is due.
func (s *notifier) sendNotifications(all bool) outcome {
	if s.Withholds() && !s.inbox.Due() && s.inbox.Lag() == 0 {
		return done
	}
	for s.inbox != nil {
		if room := s.host.Flush(); !all && !s.inbox.Due() {
			return done
		} else if !room {
			return forSocket
		}
		tail := s.Out.Tail()
		out, losses, took := s.inbox.Take(*tail, all, s.client.Encodings(), !s.client.WarnsOnLoss())
		*tail = out
		if !took {
			return done
		}
		s.lose(losses[0])
		s.lose(losses[1])
	}
	return failed
}

func (s *notifier) lose(loss error) {
	switch {
	case loss == nil || s.phase >= leaving:
	case s.client.WarnsOnLoss():
		s.sendError("WARNING", loss)
	default:
		s.disconnect(NotificationsLost, loss)
	}
}
