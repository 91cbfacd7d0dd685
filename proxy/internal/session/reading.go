package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// A session that only reads gets a backend of a standby or of the primary for each transaction, and must not be able to tell which.
// The host gives it one that has every commit it is owed. That holds for one transaction, which is what relay.current records.

func readOnlyError(code, message, hint string) error {
	err := wire.Errorf(code, "%s", message)
	err.Hint = hint
	return err
}

const useThePrimary = "This database sends its transactions to standbys. Use one whose target is the primary."

var (
	errWritesNow    = readOnlyError("0A000", "cannot set transaction read-write mode during recovery", useThePrimary)
	errWritesLater  = readOnlyError("25006", "cannot make transactions read-write during recovery", useThePrimary)
	errNotifies     = readOnlyError("25006", "cannot execute NOTIFY during recovery", useThePrimary)
	errAdvisoryLock = readOnlyError("25006", "cannot take an advisory lock during recovery",
		"A lock on a standby keeps out nobody on the primary. Use a database whose target is the primary.")
	errHiddenListen = readOnlyError("25006", "cannot execute LISTEN during recovery",
		"Name the channel in a statement of its own, or run this first in its transaction.")
)

// admitReader holds the steps before a reader's message is given a backend.
func (s *forwarder) admitReader(found *sqlscan.Result) outcome {
	switch {
	case found == nil:
	case found.Writes == sqlscan.WritesNow:
		return s.fail(errWritesNow)
	case found.Writes == sqlscan.WritesLater:
		return s.fail(errWritesLater)
	case found.Notifies > 0:
		return s.fail(errNotifies)
	case found.Effects.Has(sqlscan.AsksForLock):
		return s.fail(errAdvisoryLock)
	}
	if s.current || s.tx.Begun() {
		return done
	}
	return s.notifier.catchUp(nil) // first, since the backend must have the commits that the client hears of
}

// keepCurrent is the step before a transaction that begins on the backend of an earlier one.
func (s *forwarder) keepCurrent(found *sqlscan.Result) outcome {
	ends := found != nil && found.Has(sqlscan.Commit, sqlscan.Rollback)
	switch {
	case !s.backend.Login().Standby, found == &ofEarlierMessage:
		return done
	case found != nil && found.Effects.Has(sqlscan.ListensOpaquely):
		return s.fail(errHiddenListen)
	case ends && found.Count == 1:
	case s.current && (!ends || s.replayed || !s.tx.Begun()):
	case s.drain() != done:
		return forReplies
	case !s.host.AwaitReplay():
		return s.await(forReplay)
	}
	s.current, s.replayed = true, true
	s.endsTransaction = ends
	return done
}

// listensInLongQuery reports whether m may hold a LISTEN that only shows when it is too late to prepare for it.
func (s *forwarder) listensInLongQuery(m *input.Message) bool {
	return m.Kind == 'Q' && !m.Whole() && s.inbox != nil
}

// isChoosing reports whether a reader's backend is being chosen, or has been, for a transaction that has yet to begin.
func (s *relay) isChoosing() bool {
	return s.config.ReadOnly && s.phase == relaying && (s.current || s.waiting == forBackend || s.waiting == forReplay)
}

// Replayed ends a Host.AwaitReplay.
func (s *Session) Replayed(err error) {
	if !s.resume(forReplay) {
		return
	}
	if err != nil {
		s.in.Refuse(err)
	} else {
		s.current, s.forwarder.replayed = true, true
	}
	s.Advance()
}
