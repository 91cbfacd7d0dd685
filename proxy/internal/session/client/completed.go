package client

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// tags holds the start of the command tag of each kind. A COMMIT or PREPARE TRANSACTION may also end in ROLLBACK.
var tags = [sqlscan.Kinds]string{
	sqlscan.Listen: "LISTEN", sqlscan.Unlisten: "UNLISTEN", sqlscan.UnlistenAll: "UNLISTEN",
	sqlscan.Commit: "COMMIT", sqlscan.Rollback: "ROLLBACK", sqlscan.PrepareTransaction: "PREPARE TRANSACTION",
	sqlscan.Savepoint: "SAVEPOINT", sqlscan.Release: "RELEASE", sqlscan.RollbackTo: "ROLLBACK",
	sqlscan.Set: "SET", sqlscan.Reset: "RESET", sqlscan.SetDefault: "SET", sqlscan.ResetAll: "RESET", sqlscan.DiscardAll: "DISCARD ALL",
	sqlscan.Prepare: "PREPARE", sqlscan.Deallocate: "DEALLOCATE", sqlscan.DeallocateAll: "DEALLOCATE ALL", sqlscan.Copy: "COPY",
	sqlscan.CloseAll: "CLOSE CURSOR ALL", sqlscan.Discard: "DISCARD",
	sqlscan.Lock: "SELECT", sqlscan.Unlock: "SELECT", sqlscan.UnlockAll: "SELECT", sqlscan.SetConfig: "SELECT",
}

// verbs holds what each kind means to the client's channels.
var verbs = [sqlscan.Kinds]channels.Verb{
	sqlscan.Listen: channels.Listen, sqlscan.Unlisten: channels.Unlisten, sqlscan.UnlistenAll: channels.UnlistenAll,
	sqlscan.Commit: channels.Commit, sqlscan.Rollback: channels.Rollback, sqlscan.PrepareTransaction: channels.Rollback,
	sqlscan.Savepoint: channels.Savepoint, sqlscan.Release: channels.Release, sqlscan.RollbackTo: channels.RollbackTo,
}

// verbOf returns nothing for a channel that only the read-back can name.
func verbOf(kind sqlscan.Kind, statement sqlscan.Statement) channels.Verb {
	if (kind == sqlscan.Listen || kind == sqlscan.Unlisten) && !statement.Exact {
		return channels.None
	}
	return verbs[kind]
}

// endsLate reports whether EXECUTE ends the transaction. Postgres carries that out
// only when the query or batch is over, so the statements in between share its fate.
func endsLate(statement sqlscan.Statement) bool {
	verb := verbs[statement.Kind]
	return statement.Via != "" && (verb == channels.Commit || verb == channels.Rollback)
}

// completed follows the command tag of the statement that runs, whether Postgres has answered it or the proxy.
func (c *Client) completed(w *Watch, tag string) {
	if statement, followed := w.running(); followed {
		c.did(w, statement, tag)
		w.next++
	}
	w.index++
}

func (c *Client) did(w *Watch, statement sqlscan.Statement, tag string) {
	kind := statement.Kind
	if strings.HasPrefix(tag, "ROLLBACK") && (kind == sqlscan.Commit || kind == sqlscan.PrepareTransaction) {
		kind = sqlscan.Rollback
	}
	switch {
	case !strings.HasPrefix(tag, tags[kind]):
		// The scanner has split the query differently from Postgres, so nothing that it found can be trusted.
		c.Expect(&sqlscan.Result{Effects: sqlscan.AnyCode | sqlscan.Taints | sqlscan.ListensOpaquely})
		return
	case endsLate(statement):
		if kind != sqlscan.Commit || statement.Chain { // any other commit shows in the status
			c.Channels.Postpone(verbs[kind])
		}
		return
	}
	key := ""
	if w.answered == nil && !w.noticed && isAnswerable(kind) {
		key = strings.Clone(c.knownKey(statement, w))
	}
	if key != "" && kind != sqlscan.Set {
		c.config.Pool.known.Put(key, tag)
	}
	switch kind {
	case sqlscan.Prepare:
		c.preparedBySQL(statement, w)
	case sqlscan.Deallocate:
		c.Pins.MayRemove(pins.Statement)
		if statement.Exact {
			c.DropStatement(statement.Name)
		}
	case sqlscan.DeallocateAll:
		c.Statements.Clear()
		c.backend.DeallocatedAll()
	case sqlscan.Set, sqlscan.Reset, sqlscan.SetDefault, sqlscan.ResetAll:
		c.didSet(w, statement, key)
	case sqlscan.DiscardAll:
		c.discardedAll()
	case sqlscan.Discard:
		c.discarded(tag)
	case sqlscan.CloseAll:
		c.cleared(backend.Cursors)
	case sqlscan.UnlockAll:
		c.cleared(backend.Locks)
	default:
		if kind == sqlscan.Listen && w.answered == nil {
			c.backend.SetListens(true)
		}
		c.Channels.Follow(verbOf(kind, statement), statement.Name)
	}
	if kind == sqlscan.DiscardAll || kind == sqlscan.Commit && (!c.Channels.Opaque() || statement.Index < w.transparent) {
		c.Channels.ForgetHeld()
	}
}

// didSet follows a SET or a RESET. The pool remembers the value of a SET under the key.
func (c *Client) didSet(w *Watch, statement sqlscan.Statement, key string) {
	followed := true
	switch {
	case statement.Kind == sqlscan.ResetAll:
		c.Settings.DidResetAll()
		c.cleared(backend.Settings)
	case statement.Local:
	case !statement.Exact:
		c.Settings.MayChangeAny()
	case statement.Kind != sqlscan.Set:
		followed = c.Settings.DidReset(statement.Name)
	default:
		if value, known := c.valueOfSet(w, key); known {
			followed = c.Settings.DidSetTo(statement.Name, value)
		} else {
			followed = c.Settings.DidSet(statement.Name, key)
		}
	}
	if !followed {
		c.Expect(&sqlscan.Result{Effects: sqlscan.SetsBuiltin | sqlscan.SetsUnknown})
	}
}

func (c *Client) valueOfSet(w *Watch, key string) (value string, known bool) {
	if w.answered != nil {
		return w.answered[w.next], true
	}
	return c.config.Pool.known.Get(key)
}

// cleared follows a reset. If the proxy has answered it, the client's last backend has yet to carry it out.
func (c *Client) cleared(what backend.Residue) {
	if c.backend == nil {
		c.profile.Cleared |= what
	}
}

func (c *Client) discarded(tag string) {
	if tag != backend.DiscardSequences {
		c.cleared(backend.Temp)
		return
	}
	c.sequences.hasDrawn = false
	c.cleared(backend.Sequences)
}

// discardedAll follows DISCARD ALL, which commits at once.
func (c *Client) discardedAll() {
	c.Statements.Clear()
	c.Channels.Follow(channels.UnlistenAll, "")
	c.Channels.Follow(channels.Commit, "")
	c.Settings.DidDiscardAll()
	c.Pins.Scrubbed()
	c.sequences.hasDrawn, c.ranUnread = false, false
	c.tx.Dealt(sqlscan.SetsUnknown)
	if c.backend == nil {
		c.profile.Last = nil // so it is a new client to every backend
		c.cleared(backend.Everything | backend.Plans)
	} else {
		c.backend.DiscardedAll()
	}
}
