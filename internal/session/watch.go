package session

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// watch follows the command tags of one query. A statement has happened when its tag arrives, and not before.
type watch struct {
	found *sqlscan.Result
	text  string // kept only if a PREPARE needs it
	next  int    // in found.Statements
	index int    // of the statement that runs
	// transparent counts the statements that run before anything has changed channels unseen.
	transparent int

	// added says how many statements the proxy put behind the one with some index; hiding counts them down.
	added  map[int]int
	hiding int
	// heldTag waits for them, since a query's last tag must not precede its implicit commit.
	heldTag string
	loads   []int // indexes of the statements behind which the channels are loaded
	counts  []int // and counted
	shifts  []shift
}

// tags holds the start of the command tag of each kind. A COMMIT or PREPARE TRANSACTION may also end in ROLLBACK.
var tags = [...]string{
	sqlscan.Listen: "LISTEN", sqlscan.Unlisten: "UNLISTEN", sqlscan.UnlistenAll: "UNLISTEN",
	sqlscan.Commit: "COMMIT", sqlscan.Rollback: "ROLLBACK", sqlscan.PrepareTransaction: "PREPARE TRANSACTION",
	sqlscan.Savepoint: "SAVEPOINT", sqlscan.Release: "RELEASE", sqlscan.RollbackTo: "ROLLBACK",
	sqlscan.Reset: "RESET", sqlscan.SetDefault: "SET", sqlscan.ResetAll: "RESET", sqlscan.DiscardAll: "DISCARD ALL",
	sqlscan.Prepare: "PREPARE", sqlscan.Deallocate: "DEALLOCATE", sqlscan.DeallocateAll: "DEALLOCATE ALL", sqlscan.Copy: "COPY",
}

// follow reports whether the reply is the client's.
func (s *Session) follow(w *watch, kind byte, body []byte) bool {
	if w.hiding > 0 {
		if kind == 'C' {
			if w.hiding--; slices.Contains(w.counts, w.index-1) {
				s.counted(body)
			}
		}
		if w.hiding == 0 && s.phase < leaving {
			s.send('C', w.heldTag)
		}
		return false
	}
	if kind != 'C' {
		return true
	}
	if w.next < len(w.found.Statements) && w.found.Statements[w.next].Index == w.index {
		s.completed(w, w.found.Statements[w.next], string(body))
		w.next++
	}
	if w.hiding = w.added[w.index]; slices.Contains(w.loads, w.index) {
		s.actions = append(s.actions, action{kind: load})
	}
	if w.index++; w.hiding > 0 {
		w.heldTag = string(body)
	}
	return w.hiding == 0
}

func (s *Session) completed(w *watch, statement sqlscan.Statement, tag string) {
	kind := statement.Kind
	if strings.HasPrefix(tag, "ROLLBACK") && (kind == sqlscan.Commit || kind == sqlscan.PrepareTransaction) {
		kind = sqlscan.Rollback
	}
	if !strings.HasPrefix(tag, tags[kind]) {
		// The scanner has split the query differently from Postgres, so nothing that it found can be trusted.
		s.effects |= sqlscan.SetsBuiltin | sqlscan.Pins | sqlscan.Taints | sqlscan.ReadsStatements
		s.listenBlindly()
		return
	}
	if endsLate(statement) {
		s.postpone(kind, statement.Chain)
		return
	}
	switch kind {
	case sqlscan.Prepare:
		s.preparedBySQL(statement, w.text)
	case sqlscan.Deallocate:
		if statement.Exact {
			s.dropStatement(statement.Name)
		}
	case sqlscan.DeallocateAll:
		s.dropAllStatements()
	case sqlscan.ResetAll:
		s.resetAll = s.status == idle && !w.found.Effects.Has(sqlscan.SetsUnknown) && !has(w.found, sqlscan.Rollback, sqlscan.RollbackTo)
	case sqlscan.DiscardAll:
		s.discardedAll()
	default:
		s.mirror(kind, statement)
	}
	if kind == sqlscan.DiscardAll || kind == sqlscan.Commit && (!s.opaque || statement.Index < w.transparent) {
		s.forgetHeld()
	}
}

// followError follows the error of a simple query. Its last statement gets no tag
// if the implicit commit fails, and yet PREPARE and DEALLOCATE are not undone.
func (s *Session) followError(w *watch, code string) {
	if w.next == len(w.found.Statements) || w.index != w.found.Count-1 {
		return
	}
	switch last := w.found.Statements[w.next]; {
	case last.Kind != sqlscan.Prepare && last.Kind != sqlscan.Deallocate && last.Kind != sqlscan.DeallocateAll:
	case strings.HasPrefix(code, "23"), strings.HasPrefix(code, "40"), strings.HasPrefix(code, "P0"): // what fails a commit
		s.completed(w, last, tags[last.Kind])
	case w.index > 0 && code != "25P02" && code != "42P05" && code != "26000": // a deferred trigger can raise anything
		s.effects |= sqlscan.Pins
		s.backend.doubtful = true
	}
}

// discardedAll follows DISCARD ALL, which commits at once.
func (s *Session) discardedAll() {
	b := s.backend
	s.dropAllStatements()
	s.mirror(sqlscan.UnlistenAll, sqlscan.Statement{Exact: true})
	s.mirror(sqlscan.Commit, sqlscan.Statement{})
	b.settings, b.known, b.sequences = nil, nil, sequenceState{}
	s.settings, s.customNames = s.startup, nil
	s.pins &= pinnedByTaint
	s.effects &= sqlscan.DefinesFunctions | sqlscan.Taints
	s.hiddenStatements = nil
}
