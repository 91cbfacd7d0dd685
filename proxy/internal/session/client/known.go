package client

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// Outside a transaction, a query needs no backend if all that it does is known: plain LISTEN and
// UNLISTEN, and statements that only set or reset, in the very words that Postgres has accepted before.

// maxKnownText bounds the text of a statement that is remembered.
const maxKnownText = 256

// voidRow is the reply to SELECT pg_advisory_unlock_all(), up to its tag.
const voidRow = "T\x00\x00\x00\x2f\x00\x01pg_advisory_unlock_all\x00\x00\x00\x00\x00\x00\x00\x00\x00\x08\xe6\x00\x04\xff\xff\xff\xff\x00\x00" +
	"D\x00\x00\x00\x0a\x00\x01\x00\x00\x00\x00"

// answerable are the effects of the statements that can be answered.
const answerable = sqlscan.Unpins | sqlscan.SetsDialect | sqlscan.SetsPath

func isAnswerable(kind sqlscan.Kind) bool {
	return kind >= sqlscan.Set && kind <= sqlscan.DiscardAll || kind == sqlscan.CloseAll || kind == sqlscan.Discard || kind == sqlscan.UnlockAll
}

// needsBackend is set for a call that has a result of its own, and for SET ROLE, which rests on memberships.
func needsBackend(statement sqlscan.Statement) bool {
	return statement.Kind >= sqlscan.Lock && statement.Kind != sqlscan.UnlockAll || statement.Kind == sqlscan.Set && statement.Name == settings.Role
}

// knownKey returns the key under which a statement's outcome is remembered, or nothing if it may have another next time.
func (c *Client) knownKey(statement sqlscan.Statement, w *Watch) string {
	if !statement.Literal || statement.Local || statement.Via != "" || statement.End > len(w.text) || statement.End-statement.Start > maxKnownText {
		return ""
	}
	text := w.text[statement.Start:statement.End]
	switch name := statement.Name; {
	case !pgtext.IsASCII(text) || strings.Contains(text, `\`):
		return ""
	case statement.Kind != sqlscan.Set && statement.Kind != sqlscan.Reset && statement.Kind != sqlscan.SetDefault:
	case name == "datestyle" && statement.Kind == sqlscan.Set:
		// A value may leave the style or the order as it was.
		if statement.Index > 0 || c.tx.InBlock() || w.extended {
			return ""
		}
		return text + end + c.Settings.Parameter("DateStyle")
	case name == "search_path" && c.Settings.Current().Has("quote_all_identifiers"):
		return ""
	case name == settings.Role, name == settings.Authorization && statement.Kind != sqlscan.Set:
	case !settings.SelfContained(name) && !c.scanner.view.IsPlaceholder(name):
		return ""
	}
	return text
}

// knows returns what Postgres has made of a statement, if it can be answered here.
func (c *Client) knows(statement sqlscan.Statement, w *Watch) (outcome string, known bool) {
	// What the scanner has not seen is cleared before its next transaction, which is too late for a lock.
	mayClear := c.scanner.view.State != catalog.Unsure && !c.ranUnread
	switch statement.Kind {
	case sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll:
		return "", true
	case sqlscan.Set:
		known = true
	case sqlscan.Reset, sqlscan.SetDefault:
		known = c.Settings.CanReset(statement.Name) && mayClear
	case sqlscan.DiscardAll:
		known = mayClear && w.found.Count == 1 && c.Settings.CanReset("")
	case sqlscan.ResetAll, sqlscan.CloseAll, sqlscan.Discard, sqlscan.UnlockAll:
		known = mayClear && !statement.Aliased
	}
	// A RESET reports values of the start-up packet, which only Postgres can convert.
	if !known || c.backend != nil || w.found.Count > settings.MaxChanges || !c.scanner.encodings.Same(c.Settings.Startup().Key()) {
		return "", false
	}
	return c.config.Pool.known.Get(c.knownKey(statement, w))
}

// CanAnswer returns the watch that Answer takes, if the proxy can answer a query by itself.
func (c *Client) CanAnswer(found *sqlscan.Result, text []byte) *Watch {
	if found.Count != len(found.Statements) || found.Effects&^answerable != 0 || found.Incomplete {
		return nil
	}
	if slices.ContainsFunc(found.Statements, needsBackend) {
		return nil
	}
	w := &Watch{found: found, text: string(text), answered: make([]string, 0, found.Count), transparent: found.Count}
	for _, statement := range found.Statements {
		outcome, known := c.knows(statement, w)
		if !known {
			return nil
		}
		w.answered = append(w.answered, outcome)
	}
	if !c.scanner.encodings.Same(w.text) {
		return nil
	}
	return w
}

// Answer appends the reply that Postgres would give up to its ReadyForQuery, and follows it.
func (c *Client) Answer(out []byte, w *Watch) []byte {
	if w.found.Count == 0 {
		return wire.Append(out, 'I')
	}
	for i, statement := range w.found.Statements {
		tag := tags[statement.Kind]
		switch statement.Kind {
		case sqlscan.Discard:
			tag = w.answered[i]
		case sqlscan.UnlockAll:
			out, tag = append(out, voidRow...), "SELECT 1"
		}
		out = wire.Append(out, 'C', tag, end)
		c.completed(w, tag)
	}
	c.Channels.Follow(channels.Commit, "")
	return out
}
