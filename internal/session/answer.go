package session

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/catalog"
	"github.com/pgherald/pgherald/internal/pgtext"
	"github.com/pgherald/pgherald/internal/session/channels"
	"github.com/pgherald/pgherald/internal/session/settings"
	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// Outside a transaction, a query needs no backend if all that it does is known: plain LISTEN and
// UNLISTEN, and statements that only set or reset, in the very words that Postgres has accepted before.

// maxKnownText bounds the text of a statement that is remembered.
const maxKnownText = 256

// voidRow is the reply to SELECT pg_advisory_unlock_all(), up to its tag.
const voidRow = "T\x00\x00\x00\x2f\x00\x01pg_advisory_unlock_all\x00\x00\x00\x00\x00\x00\x00\x00\x00\x08\xe6\x00\x04\xff\xff\xff\xff\x00\x00" +
	"D\x00\x00\x00\x0a\x00\x01\x00\x00\x00\x00"

func isAnswerable(kind sqlscan.Kind) bool {
	return kind >= sqlscan.Set && kind <= sqlscan.DiscardAll || kind == sqlscan.CloseAll || kind == sqlscan.Discard || kind == sqlscan.UnlockAll
}

func onlySets(found *sqlscan.Result) bool {
	return found.Count == len(found.Statements) && !slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		return statement.Kind < sqlscan.Set || statement.Kind > sqlscan.ResetAll
	})
}

// knownKey returns the key under which a statement's outcome is remembered, or nothing if it may have another next time.
func (s *Session) knownKey(statement sqlscan.Statement, query string) string {
	if !statement.Literal || statement.Local || statement.Via != "" || statement.End > len(query) || statement.End-statement.Start > maxKnownText {
		return ""
	}
	text := query[statement.Start:statement.End]
	switch name := statement.Name; {
	case !pgtext.IsASCII(text) || strings.Contains(text, `\`):
		return ""
	case statement.Kind != sqlscan.Set && statement.Kind != sqlscan.Reset && statement.Kind != sqlscan.SetDefault:
	case name == "datestyle" && statement.Kind == sqlscan.Set:
		// A value may leave the style or the order as it was.
		if statement.Index > 0 || s.tx.status != txIdle || s.backend != nil && s.backend.Pending()[0].Kind != 'Q' {
			return ""
		}
		return text + end + s.settings.Parameter("DateStyle")
	case name == settings.Role, name == settings.Authorization && statement.Kind != sqlscan.Set:
	case !settings.SelfContained(name) && !s.scanner.view.IsPlaceholder(name):
		return ""
	}
	return text
}

// knows returns the value that a statement would set, if it can be answered here.
func (s *Session) knows(statement sqlscan.Statement, found *sqlscan.Result, query string) (value string, known bool) {
	// Only a backend can be rid of what the scanner has not seen.
	trusted := !s.config.Pool.Strict.Load() && s.scanner.view.State != catalog.Unsure
	switch statement.Kind {
	case sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll:
		return "", true
	case sqlscan.Set:
		known = statement.Name != settings.Role // which rests on memberships
	case sqlscan.Reset, sqlscan.SetDefault:
		known = s.settings.CanReset(statement.Name)
	case sqlscan.DiscardAll:
		known = trusted && found.Count == 1 && s.settings.CanReset("")
	case sqlscan.ResetAll, sqlscan.CloseAll, sqlscan.Discard, sqlscan.UnlockAll:
		known = trusted && !statement.Aliased
	}
	if !known || s.backend != nil {
		return "", false
	}
	return s.config.Pool.known.get(s.knownKey(statement, query))
}

// canAnswer returns the values that the query's statements set. The empty query is that by which a listener checks its connection.
func (s *Session) canAnswer(found *sqlscan.Result, text []byte) (values []string, known bool) {
	if s.tx.begun || found.Count != len(found.Statements) || found.Effects&^sqlscan.Unpins != 0 || found.Incomplete || found.Count == 0 && s.inbox == nil {
		return nil, false
	}
	query := string(text)
	for _, statement := range found.Statements {
		value, known := s.knows(statement, found, query)
		if !known {
			return nil, false
		}
		values = append(values, value)
	}
	return values, s.scanner.encodings.Same(query)
}

func (s *Session) answer(found *sqlscan.Result, values []string) outcome {
	names := s.channels.Unsubscribed(listens(found))
	if err := s.inbox.TakeRefusal(); err != nil {
		return s.fail(err)
	}
	if err := s.channelLimit(len(names)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if o := s.catchUp(names); o != done {
		return o
	}
	if found.Count == 0 {
		s.send('I')
	}
	before := s.settings.Current()
	for i, statement := range found.Statements {
		s.answerStatement(statement, values[i])
	}
	if s.channels.Follow(channels.Commit, ""); slices.ContainsFunc(found.Statements, func(st sqlscan.Statement) bool { return st.Kind != sqlscan.Listen }) {
		s.inbox.Leave(s.channels.Prune())
	}
	s.channels.EstablishOnly(listens(found))
	parameters := s.settings.Predict(before)
	if s.checkSettings(before); s.phase >= leaving {
		return failed
	}
	s.report(parameters)
	s.statements.Unnamed.Drop()
	s.count(found)
	s.Counts.Answered += uint32(found.Count)
	return s.endBatch()
}

func (s *Session) answerStatement(statement sqlscan.Statement, value string) {
	tag := tags[statement.Kind]
	switch statement.Kind {
	case sqlscan.Set:
		s.settings.DidSetTo(statement.Name, value)
	case sqlscan.Reset, sqlscan.SetDefault:
		s.settings.DidReset(statement.Name)
	case sqlscan.ResetAll:
		s.settings.DidResetAll()
	case sqlscan.DiscardAll:
		s.discardedAll()
		s.last = lease{} // what currval would find there is no longer the client's
	case sqlscan.Discard:
		if tag = value; tag == discardSequences {
			s.sequences, s.last = s.sequences&^hasDrawn, lease{}
		}
	case sqlscan.UnlockAll:
		s.Out.Append([]byte(voidRow))
		tag = "SELECT 1"
	case sqlscan.CloseAll:
	default:
		s.channels.Follow(verbs[statement.Kind], statement.Name)
	}
	s.send('C', tag, end)
}
