package fanout

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

const (
	reasonOverflow      = "queue_overflow"
	reasonTotalOverflow = "total_overflow"
	reasonListenerLost  = "listener_lost"
	reasonHubLost       = "hub_lost"
	reasonRestored      = "gap_ended"
)

var reasons = [...]string{reasonOverflow, reasonTotalOverflow, reasonListenerLost, reasonHubLost, reasonRestored}

// Loss marks the place in a queue at which notifications are missing. It never changes.
type Loss struct {
	// Reason is one of:
	//   - queue_overflow: the subscriber's queue passed its bound and was emptied;
	//   - total_overflow: all queues passed theirs, and this was among the longest;
	//   - listener_lost: a gap begins, since the connection to Postgres ended;
	//   - hub_lost: a gap begins, since the stream from the hub could not be resumed;
	//   - gap_ended: the stream is whole from here on, so this is the time to catch up.
	Reason string

	sequence uint64 // of the first notification behind it
	dropped  tally
	cause    error
}

// Err says what was lost, in the form that a client is sent.
func (l *Loss) Err() *pgconn.PgError {
	err := wire.Errorf("08006", "notifications may have been lost (%s)", l.Reason)
	err.Hint = "Read the state that the notifications announce again."
	switch l.Reason {
	case reasonOverflow, reasonTotalOverflow:
		err.Code = "54000"
		err.Message = fmt.Sprintf("%d notifications were lost (%s)", l.dropped.count, l.Reason)
		err.Detail = fmt.Sprintf("The client fell %d bytes behind, because it read too slowly or stayed in a transaction.", l.dropped.bytes)
	case reasonRestored:
		err.Detail = "Notifications are delivered again. Those sent since the connection was lost are missing."
	default:
		err.Detail = fmt.Sprintf("The connection that brings notifications ended: %v. None arrive until it is restored.", l.cause)
	}
	return err
}

// hubError marks a failure of the way to the hub.
type hubError struct{ error }

func (e hubError) Unwrap() error { return e.error }

func lossOfSource(cause error) Loss {
	if errors.As(cause, &hubError{}) {
		return Loss{Reason: reasonHubLost, cause: cause}
	}
	return Loss{Reason: reasonListenerLost, cause: cause}
}

// record puts a loss at the end of the queue; the caller sees to the wake. To
// bound the list, it takes the place of an unread one with the same reason. The
// first stays while notifications may follow it, since none may pass a gap untold.
func (s *Subscriber) record(loss Loss) {
	s.db.router.counters.losses[slices.Index(reasons[:], loss.Reason)].Add(1)
	loss.sequence = s.db.sequence
	var first *Loss
	if len(s.losses) > 0 && len(s.queue) > 0 {
		first = s.losses[0]
	}
	s.losses = slices.DeleteFunc(s.losses, func(older *Loss) bool {
		if older.Reason != loss.Reason || older == first {
			return false
		}
		loss.dropped.count += older.dropped.count
		loss.dropped.bytes += older.dropped.bytes
		return true
	})
	s.losses = append(s.losses, &loss)
}

// overflow empties the queue and records that.
func (s *Subscriber) overflow(reason string) RecentLoss {
	dropped, channel := s.queue.size(), s.stats().BehindOn
	for len(s.queue) > 0 {
		s.move(s.queue[len(s.queue)-1], nil)
	}
	s.record(Loss{Reason: reason, dropped: dropped})
	s.db.router.sweepers.add(s.appendIfUnqueued(nil))
	return RecentLoss{
		Peer: s.peer, Time: time.Now(), Reason: reason, Database: s.db.name, Channel: channel, Notifications: dropped.count, Listeners: 1,
	}
}
