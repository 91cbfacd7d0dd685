package client

import (
	"math"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// A query's text is changed for a standby (reading.go), and in four cases: RESET must return to a value of
// the start-up packet, which the backend never saw; the client's channels matter
// in a transaction that began before the backend could be made to listen; a
// COMMIT in mid-query may leave no channel, which only the backend can tell; and RefreshSQL.

// RefreshSQL goes before a CREATE ... IF NOT EXISTS that may have waited for an advisory lock while another made the object.
// It takes a lock that it does not keep, which makes Postgres look at what has changed. A new backend would do so as it fills its caches.
const RefreshSQL = "SELECT pg_catalog.pg_relation_size('pg_catalog.pg_am')"

// ErrHiddenChannels refuses a call that no edit can reach.
var ErrHiddenChannels = func() error {
	err := wire.Errorf("0A000", "pg_listening_channels() cannot be called from a function or a DO block in the middle of a transaction")
	err.Hint = "Call it in the query itself, or outside a transaction block."
	return err
}()

// What the statements that are added to a query are for.
const (
	restores  rewrite.Purpose = iota
	counts                    // they are channels.CountSQL
	loads                     // they put the client's channels on the backend
	refreshes                 // they are RefreshSQL
)

// RestoreSQL returns what must follow a statement for its default to be the value of the start-up packet.
func (c *Client) RestoreSQL(statement sqlscan.Statement) []string {
	switch statement.Kind {
	case sqlscan.ResetAll:
		return c.Settings.RestoreAll()
	case sqlscan.Reset, sqlscan.SetDefault:
		return c.Settings.Restore(statement.Name, statement.Local)
	}
	return nil
}

// MustCount reports whether channels.CountSQL must follow a statement. In a chained transaction it would take the snapshot too soon.
func (c *Client) MustCount(found *sqlscan.Result, statement sqlscan.Statement) bool {
	unseen := c.Channels.Opaque() || found.Effects.Has(sqlscan.ListensOpaquely) && statement.Index >= found.Transparent
	return statement.Kind == sqlscan.Commit && !statement.Chain && !endsLate(statement) && unseen && c.Channels.Len() > 0
}

// addFollowUps adds what must run right behind a RESET, a COMMIT or an advisory lock.
func (c *Client) addFollowUps(edits *rewrite.Edits, found *sqlscan.Result) {
	if before := found.BeforeCreate; before.End > 0 && found.Effects.Has(sqlscan.CreatesIfMissing) {
		edits.Add(before.Index, before.End, refreshes, []string{RefreshSQL})
	}
	for _, statement := range found.Statements {
		if statement.Local && found.Count == 1 && c.tx.Status() == txn.Idle {
			continue // it does nothing but warn, which it would not in company
		}
		if restore := c.RestoreSQL(statement); len(restore) > 0 {
			edits.Add(statement.Index, statement.End, restores, restore)
		}
		if c.MustCount(found, statement) && statement.Index < found.Count-1 {
			edits.Add(statement.Index, statement.End, counts, channels.CountSQL)
		}
	}
}

// HidesChannels reports whether pg_listening_channels() would miss channels of the client'c.
func (c *Client) HidesChannels(found *sqlscan.Result) bool {
	// In a failed transaction it does not run, unless something ahead of it has ended that.
	doomed := c.tx.StillAborted() && !found.Has(sqlscan.Commit, sqlscan.Rollback, sqlscan.RollbackTo)
	return found.Effects.Has(sqlscan.ReadsChannels) && !c.Channels.Loaded() && !doomed &&
		(len(c.Channels.Listened()) > 0 || found.Has(sqlscan.Commit) && len(c.Channels.ListenedAfterCommit()) > 0)
}

// Edited returns the text of a statement with the client's channels in place of pg_listening_channels(), and no LISTEN for a standby.
func (c *Client) Edited(st *Statement) string {
	var edits rewrite.Edits
	if c.HidesChannels(st.Found) {
		c.editChannels(&edits, st.Found)
	}
	c.editListens(&edits, st.Found)
	return edits.Apply([]byte(st.Text), c.scanner.dialect.Encoding)
}

// editChannels plays the query ahead on a copy of the channels: if a statement runs, those before it have succeeded.
// It writes the channels in place of pg_listening_channels(), and loads them again behind a rollback that unloads them.
func (c *Client) editChannels(edits *rewrite.Edits, found *sqlscan.Result) {
	if c.Channels.Loaded() || !found.Effects.Has(sqlscan.ReadsChannels|sqlscan.ListensOpaquely) {
		return
	}
	ahead, calls, aborted := c.Channels.Clone(), found.Calls, c.tx.Status() == txn.Aborted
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
		ahead.Follow(verb, statement.Name)
		if verb != channels.Rollback && verb != channels.RollbackTo {
			continue
		}
		aborted = false
		if found.Effects.Has(sqlscan.ListensOpaquely) && !ahead.LoadPending() && statement.Index < found.Count-1 {
			edits.Add(statement.Index, statement.End, loads, ahead.LoadSQL(c.scanner.encodings))
			ahead.Follow(channels.Load, "")
		}
	}
	replaceCallsBefore(math.MaxInt)
}
