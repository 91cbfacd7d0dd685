package session

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/pgherald/pgherald/internal/pgtext"
	"github.com/pgherald/pgherald/internal/session/channels"
	"github.com/pgherald/pgherald/internal/session/sqlscan"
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

// purpose is what the statements of an edit are for.
type purpose uint8

const (
	restores purpose = iota
	counts           // they are channels.CountSQL
	loads            // they put the client's channels on the backend
)

// edit replaces the bytes from start to end.
type edit struct {
	start, end int
	text       string
	// added counts the statements in text, which follow the statement with that index.
	index, added int
	purpose      purpose
	// In the edited text, characters behind position have moved by distance.
	position, distance int
}

func behind(statement sqlscan.Statement, p purpose, added []string) edit {
	return edit{start: statement.End, end: statement.End, text: ";" + strings.Join(added, ";"), index: statement.Index, added: len(added), purpose: p}
}

// restoreSQL returns what must follow a statement for its default to be the value of the start-up packet.
func (s *Session) restoreSQL(statement sqlscan.Statement) []string {
	switch statement.Kind {
	case sqlscan.ResetAll:
		return s.settings.RestoreAll()
	case sqlscan.Reset, sqlscan.SetDefault:
		return s.settings.Restore(statement.Name, statement.Local)
	}
	return nil
}

// mustCount reports whether channels.CountSQL must follow a statement. In a chained transaction it would take the snapshot too soon.
func (s *Session) mustCount(found *sqlscan.Result, statement sqlscan.Statement) bool {
	unseen := s.channels.Opaque() || found.Effects.Has(sqlscan.ListensOpaquely) && statement.Index >= found.Transparent
	return statement.Kind == sqlscan.Commit && !statement.Chain && !endsLate(statement) && unseen && s.channels.Len() > 0
}

// followUpEdits adds what must run right behind a RESET or a COMMIT.
func (s *Session) followUpEdits(found *sqlscan.Result) (edits []edit) {
	for _, statement := range found.Statements {
		if statement.Local && found.Count == 1 && s.tx.status == txIdle {
			continue // it does nothing but warn, which it would not in company
		}
		if restore := s.restoreSQL(statement); len(restore) > 0 {
			edits = append(edits, behind(statement, restores, restore))
		}
		if s.mustCount(found, statement) && statement.Index < found.Count-1 {
			edits = append(edits, behind(statement, counts, channels.CountSQL))
		}
	}
	return edits
}

// hidesChannels reports whether pg_listening_channels() would miss channels of the client's.
func (s *Session) hidesChannels(found *sqlscan.Result) bool {
	// In a failed transaction it does not run, unless something ahead of it has ended that.
	doomed := s.stillFailed() && !has(found, sqlscan.Commit, sqlscan.Rollback, sqlscan.RollbackTo)
	return found.Effects.Has(sqlscan.ReadsChannels) && !s.channels.Loaded() && !doomed &&
		(len(s.channels.Listened()) > 0 || has(found, sqlscan.Commit) && len(s.channels.ListenedAfterCommit()) > 0)
}

// channelEdits plays the query ahead on a copy of the channels: if a statement runs, those before it have succeeded.
// It writes the channels in place of pg_listening_channels(), and loads them again behind a rollback that unloads them.
func (s *Session) channelEdits(found *sqlscan.Result) (edits []edit) {
	if s.channels.Loaded() || !found.Effects.Has(sqlscan.ReadsChannels|sqlscan.ListensOpaquely) {
		return nil
	}
	ahead, calls, aborted := s.channels.Clone(), found.Calls, s.tx.status == txFailed
	replaceCallsBefore := func(position int) {
		for ; len(calls) > 0 && calls[0].Start < position && !ahead.Loaded(); calls = calls[1:] {
			text := "unnest(" + pgtext.Array(ahead.Listened()) + ") "
			if calls[0].NamesColumn {
				text += "AS pg_listening_channels "
			}
			edits = append(edits, edit{start: calls[0].Start, end: calls[0].End, text: text})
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
			edits = append(edits, behind(statement, loads, ahead.LoadSQL(s.scanner.encodings)))
			ahead.Follow(channels.Load, "")
		}
	}
	replaceCallsBefore(math.MaxInt)
	return edits
}

// edit returns the edited text, and remembers the edits.
func (w *watch) edit(text []byte, edits []edit, dialect sqlscan.Dialect) string {
	characters := func(text []byte) int {
		if dialect.Encoding == "UTF8" {
			return utf8.RuneCount(text)
		}
		return len(text)
	}
	slices.SortFunc(edits, func(a, b edit) int { return a.start - b.start })
	var edited []byte
	from, position, distance := 0, 0, 0
	for _, e := range edits {
		edited = append(append(edited, text[from:e.start]...), e.text...)
		position += characters(text[from:e.start]) + len(e.text)
		distance += len(e.text) - characters(text[e.start:e.end])
		e.position, e.distance, from = position, distance, e.end
		w.edits = append(w.edits, e)
	}
	return string(append(edited, text[from:]...))
}

// added counts the statements that were put behind the one with that index.
func (w *watch) added(index int) (count int) {
	for _, e := range w.editsBehind(index) {
		count += e.added
	}
	return count
}

func (w *watch) hasAdded(index int, p purpose) bool {
	return slices.ContainsFunc(w.editsBehind(index), func(e edit) bool { return e.purpose == p })
}

func (w *watch) editsBehind(index int) (edits []edit) {
	for _, e := range w.edits {
		if e.index == index && e.added > 0 {
			edits = append(edits, e)
		}
	}
	return edits
}

func (w *watch) originalPosition(position int) int {
	for _, e := range slices.Backward(w.edits) {
		if position > e.position {
			return position - e.distance
		}
	}
	return position
}

var hiddenName = regexp.MustCompile(pgtext.Hidden + `\w+`)

// translateError puts the client's statement name and the positions of its own text into an error.
func (s *Session) translateError(n note, frame []byte) []byte {
	translated, start := wire.Begin(nil, 'E')
	for rest := frame[wire.HeaderSize:]; len(rest) > 1; {
		var field []byte
		var ok bool
		if field, rest, ok = wire.CutString(rest); !ok || len(field) == 0 {
			return frame
		}
		switch {
		case string(field) == "C26000" && n.statement != nil:
			s.backend.mustClose = true // a function has deallocated what the cache holds
		case field[0] == 'P' && n.watch != nil:
			position, _ := strconv.Atoi(string(field[1:]))
			field = strconv.AppendInt([]byte{'P'}, int64(n.watch.originalPosition(position)), 10)
		case n.statement != nil:
			field = hiddenName.ReplaceAllLiteral(field, []byte(n.statement.Name))
		}
		translated = append(append(translated, field...), 0)
	}
	return wire.End(append(translated, 0), start)
}
