package session

import (
	"math"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// A query's text is changed in three cases only: RESET must return to a value of
// the start-up packet, which the backend never saw; the client's channels matter
// in a transaction that began before the backend could be made to listen; and a
// COMMIT in mid-query may leave no channel, which only the backend can tell.

var errHiddenChannels = func() error {
	err := wire.Errorf("0A000", "pg_listening_channels() cannot be called from a function or a DO block in the middle of a transaction")
	err.Hint = "Call it in the query itself, or outside a transaction block."
	return err
}()

// What the statements that are added to a query are for.
const (
	restores rewrite.Purpose = iota
	counts                   // they are channels.CountSQL
	loads                    // they put the client's channels on the backend
)

// restoreSQL returns what must follow a statement for its default to be the value of the start-up packet.
func (s *ledger) restoreSQL(statement sqlscan.Statement) []string {
	switch statement.Kind {
	case sqlscan.ResetAll:
		return s.settings.RestoreAll()
	case sqlscan.Reset, sqlscan.SetDefault:
		return s.settings.Restore(statement.Name, statement.Local)
	}
	return nil
}

// mustCount reports whether channels.CountSQL must follow a statement. In a chained transaction it would take the snapshot too soon.
func (s *ledger) mustCount(found *sqlscan.Result, statement sqlscan.Statement) bool {
	unseen := s.channels.Opaque() || found.Effects.Has(sqlscan.ListensOpaquely) && statement.Index >= found.Transparent
	return statement.Kind == sqlscan.Commit && !statement.Chain && !endsLate(statement) && unseen && s.channels.Len() > 0
}

// addFollowUps adds what must run right behind a RESET or a COMMIT.
func (s *ledger) addFollowUps(edits *rewrite.Edits, found *sqlscan.Result) {
	for _, statement := range found.Statements {
		if statement.Local && found.Count == 1 && s.tx.status == txIdle {
			continue // it does nothing but warn, which it would not in company
		}
		if restore := s.restoreSQL(statement); len(restore) > 0 {
			edits.Add(statement.Index, statement.End, restores, restore)
		}
		if s.mustCount(found, statement) && statement.Index < found.Count-1 {
			edits.Add(statement.Index, statement.End, counts, channels.CountSQL)
		}
	}
}

// hidesChannels reports whether pg_listening_channels() would miss channels of the client's.
func (s *ledger) hidesChannels(found *sqlscan.Result) bool {
	// In a failed transaction it does not run, unless something ahead of it has ended that.
	doomed := s.stillFailed() && !has(found, sqlscan.Commit, sqlscan.Rollback, sqlscan.RollbackTo)
	return found.Effects.Has(sqlscan.ReadsChannels) && !s.channels.Loaded() && !doomed &&
		(len(s.channels.Listened()) > 0 || has(found, sqlscan.Commit) && len(s.channels.ListenedAfterCommit()) > 0)
}

// editChannels plays the query ahead on a copy of the channels: if a statement runs, those before it have succeeded.
// It writes the channels in place of pg_listening_channels(), and loads them again behind a rollback that unloads them.
func (s *ledger) editChannels(edits *rewrite.Edits, found *sqlscan.Result) {
	if s.channels.Loaded() || !found.Effects.Has(sqlscan.ReadsChannels|sqlscan.ListensOpaquely) {
		return
	}
	ahead, calls, aborted := s.channels.Clone(), found.Calls, s.tx.status == txFailed
	replaceCallsBefore := func(position int) {
		for ; len(calls) > 0 && calls[0].Start < position && !ahead.Loaded(); calls = calls[1:] {
			text := "unnest(" + pgtext.Array(ahead.Listened()) + ") "
			if calls[0].NamesColumn {
				text += "AS pg_listening_channels "
			}
			edits.Replace(calls[0].Start, calls[0].End, text)
		}
	}
	for _, statement := range found.Statements {
		if statement.Kind == sqlscan.Prepare && statement.Via != "" || endsLate(statement) {
			continue // the former has the offsets of another text
		}
		replaceCallsBefore(statement.Start)
		if statement.Kind == sqlscan.Prepare {
			calls = slices.DeleteFunc(slices.Clone(calls), func(call sqlscan.Call) bool { return call.Start < statement.End })
		}
		verb := verbOf(statement.Kind, statement)
		if aborted && verb == channels.Commit {
			verb = channels.Rollback
		}
		if ahead.Follow(verb, statement.Name); verb != channels.Rollback && verb != channels.RollbackTo {
			continue
		}
		aborted = false
		if found.Effects.Has(sqlscan.ListensOpaquely) && !ahead.LoadPending() && statement.Index < found.Count-1 {
			edits.Add(statement.Index, statement.End, loads, ahead.LoadSQL(s.scanner.encodings))
			ahead.Follow(channels.Load, "")
		}
	}
	replaceCallsBefore(math.MaxInt)
}
