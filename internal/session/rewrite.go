package session

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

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

// edit replaces the bytes from start to end.
type edit struct {
	start, end int
	text       string
	// added counts the statements in text, which follow the statement with that index.
	index, added int
	counts       bool // they are countChannels
	loads        bool // they put the client's channels on the backend
}

// shift says that, in the edited text, characters behind position have moved by distance.
type shift struct{ position, distance int }

func behind(statement sqlscan.Statement, added []string) edit {
	return edit{start: statement.End, end: statement.End, text: ";" + strings.Join(added, ";"), index: statement.Index, added: len(added)}
}

// followUpEdits adds what must run right behind a RESET or a COMMIT.
func (s *Session) followUpEdits(found *sqlscan.Result) (edits []edit) {
	for _, statement := range found.Statements {
		if statement.Local && found.Count == 1 && s.status == idle {
			continue // it does nothing but warn, which it would not in company
		}
		if restore := s.restoreSQL(statement); len(restore) > 0 {
			edits = append(edits, behind(statement, restore))
		}
		if s.mustCount(found, statement) && statement.Index < found.Count-1 {
			e := behind(statement, countChannels)
			e.counts = true
			edits = append(edits, e)
		}
	}
	return edits
}

// hidesChannels reports whether pg_listening_channels() would miss channels of the client's.
func (s *Session) hidesChannels(found *sqlscan.Result) bool {
	// In a failed transaction it does not run, unless something ahead of it has ended that.
	doomed := s.stillFailed() && !has(found, sqlscan.Commit, sqlscan.Rollback, sqlscan.RollbackTo)
	return found.Effects.Has(sqlscan.ReadsChannels) && !s.loaded && !doomed &&
		(len(s.listened()) > 0 || has(found, sqlscan.Commit) && len(s.listenedAfterCommit()) > 0)
}

// channelEdits plays the query ahead on a copy of the channels: if a statement runs, those before it have succeeded.
// It writes the channels in place of pg_listening_channels(), and loads them again behind a rollback that unloads them.
func (s *Session) channelEdits(found *sqlscan.Result) (edits []edit) {
	if s.loaded || !found.Effects.Has(sqlscan.ReadsChannels|sqlscan.ListensOpaquely) {
		return nil
	}
	ahead := &Session{backend: &Backend{}}
	ahead.channels, ahead.actions, ahead.nextOrder = maps.Clone(s.channels), slices.Clone(s.actions), s.nextOrder
	calls, aborted := found.Calls, s.status == failed
	replaceCallsBefore := func(position int) {
		for ; len(calls) > 0 && calls[0].Start < position && !ahead.loaded; calls = calls[1:] {
			edits = append(edits, callEdit(calls[0], ahead.listened()))
		}
	}
	for _, statement := range found.Statements {
		kind := statement.Kind
		if kind == sqlscan.Prepare && statement.Via != "" {
			continue // its offsets are those of another text
		}
		if endsLate(statement) {
			continue
		}
		replaceCallsBefore(statement.Start)
		if kind == sqlscan.Prepare {
			calls = slices.DeleteFunc(slices.Clone(calls), func(call sqlscan.Call) bool { return call.Start < statement.End })
		}
		if aborted && (kind == sqlscan.Commit || kind == sqlscan.PrepareTransaction) {
			kind = sqlscan.Rollback
		}
		ahead.mirror(kind, statement)
		if kind != sqlscan.Rollback && kind != sqlscan.RollbackTo {
			continue
		}
		aborted = false
		if found.Effects.Has(sqlscan.ListensOpaquely) && !ahead.loadPending() && statement.Index < found.Count-1 {
			e := behind(statement, s.loadSQL(ahead.listenedAfterCommit()))
			e.loads = true
			edits = append(edits, e)
			ahead.actions = append(ahead.actions, action{kind: load})
		}
	}
	replaceCallsBefore(math.MaxInt)
	return edits
}

func callEdit(call sqlscan.Call, channels []string) edit {
	for i, name := range channels {
		channels[i] = textValue(name)
	}
	text := "unnest(ARRAY[" + strings.Join(channels, ",") + "]::pg_catalog.text[])"
	if call.NamesColumn {
		text += " AS pg_listening_channels"
	}
	return edit{start: call.Start, end: call.End, text: text + " "}
}

func (s *Session) applyEdits(text []byte, edits []edit, w *watch) string {
	characters := func(text []byte) int {
		if s.dialect.Encoding == "UTF8" {
			return utf8.RuneCount(text)
		}
		return len(text)
	}
	slices.SortFunc(edits, func(a, b edit) int { return a.start - b.start })
	var edited []byte
	w.added = map[int]int{}
	from, position, distance := 0, 0, 0
	for _, e := range edits {
		edited = append(append(edited, text[from:e.start]...), e.text...)
		position += characters(text[from:e.start]) + len(e.text)
		distance += len(e.text) - characters(text[e.start:e.end])
		w.shifts = append(w.shifts, shift{position, distance})
		if w.added[e.index] += e.added; e.loads {
			w.loads = append(w.loads, e.index)
		}
		if e.counts {
			w.counts = append(w.counts, e.index)
		}
		from = e.end
	}
	return string(append(edited, text[from:]...))
}

// parseWithChannels prepares a variant of st that has the client's channels written in, and returns its name.
func (s *Session) parseWithChannels(m *message, st *statement) string {
	return s.parseOnce(m, &statement{text: s.applyEdits([]byte(st.text), s.channelEdits(st.found), &watch{}), types: st.types})
}

// parseOnce prepares a statement for m alone, and returns its name.
func (s *Session) parseOnce(m *message, st *statement) string {
	b := s.backend
	name := b.parse(st, s.config.StatementCache)
	b.expect(m.helper('P', nil))
	b.garbage = append(b.garbage, name)
	return name
}

// translateError puts the client's statement name and the positions of its own text into an error.
func (s *Session) translateError(e *expectation, frame []byte) []byte {
	translated, start := wire.Begin(nil, 'E')
	for rest := frame[wire.HeaderSize:]; len(rest) > 1; {
		var field []byte
		var ok bool
		if field, rest, ok = wire.CutString(rest); !ok || len(field) == 0 {
			return frame
		}
		switch {
		case string(field) == "C26000" && e.renamed != "":
			s.backend.doubtful = true // a function has deallocated what the cache holds
		case field[0] == 'P' && e.watch != nil:
			position, _ := strconv.Atoi(string(field[1:]))
			field = strconv.AppendInt([]byte{'P'}, int64(e.watch.originalPosition(position)), 10)
		case e.renamed != "":
			field = hiddenName.ReplaceAllLiteral(field, []byte(e.renamed))
		}
		translated = append(append(translated, field...), 0)
	}
	return wire.End(append(translated, 0), start)
}

func (w *watch) originalPosition(position int) int {
	for _, shift := range slices.Backward(w.shifts) {
		if position > shift.position {
			return position - shift.distance
		}
	}
	return position
}
