package session

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// watch follows the command tags of one query. A statement has happened when its tag arrives, and not before.
type watch struct {
	found *sqlscan.Result
	text  string
	next  int // in found.Statements
	index int // of the statement that runs
	// transparent counts the statements that run before anything has changed channels unseen.
	transparent int

	noticed bool // Postgres has sent a notice

	edits rewrite.Edits
	// hiding counts down the statements that the proxy has put behind the last one.
	hiding int
	// heldTag waits for them, since a query's last tag must not precede its implicit commit.
	heldTag string
}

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

// needsWatch reports whether the command tags of what was found must be followed.
func (s *ledger) needsWatch(found *sqlscan.Result) bool {
	return slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		if verbs[statement.Kind] >= channels.Savepoint {
			return s.channels.Actions() > 0 || endsLate(statement) || found.Effects.Has(sqlscan.ListensOpaquely)
		}
		return true
	})
}

// newWatch must precede expect.
func (s *ledger) newWatch(found *sqlscan.Result, text []byte) *watch {
	w := &watch{found: found}
	if !s.channels.Opaque() {
		w.transparent = found.Transparent
	}
	if has(found, sqlscan.Prepare) || len(text) <= 16*maxKnownText {
		w.text = string(text)
	}
	return w
}

// ignoresRows reports whether those of the statement that runs are only the client's business.
func (w *watch) ignoresRows() bool {
	statements := w.found.Statements[w.next:]
	return w.hiding == 0 && (len(statements) == 0 || statements[0].Index != w.index || statements[0].Kind < sqlscan.Lock)
}

// followRow takes the result of a statement's sole call, in either format.
func (s *ledger) followRow(statement sqlscan.Statement, row []byte) {
	const header = 6 // the count of columns, and the size of the first
	if len(row) < header || int(int32(binary.BigEndian.Uint32(row[2:]))) != len(row)-header {
		if statement.Kind == sqlscan.SetConfig { // or else it is NULL, and nothing was called
			s.expect(&sqlscan.Result{Settings: []string{statement.Name}})
		}
		return
	}
	value := string(row[header:])
	switch succeeded := value != "f" && value != "\x00"; {
	case statement.Kind == sqlscan.SetConfig:
		// The encoding may have changed earlier in this transaction.
		if !pgtext.IsASCII(value) || !s.settings.DidSetTo(statement.Name, value) {
			s.expect(&sqlscan.Result{Settings: []string{statement.Name}})
		}
	case statement.Kind == sqlscan.UnlockAll:
		s.pins.UnlockedAll()
	case succeeded && statement.Kind == sqlscan.Lock:
		s.pins.Locked()
	case succeeded:
		s.pins.Unlocked()
	}
}

// follow takes a message of the reply, and returns what the client gets for it.
func (s *ledger) follow(w *watch, frame []byte) []byte {
	kind, body := frame[0], frame[wire.HeaderSize:]
	if kind == 'D' && w.hiding == 0 && !w.ignoresRows() {
		s.followRow(w.found.Statements[w.next], body)
	}
	if w.noticed = w.noticed || kind == 'N'; kind != 'C' {
		return w.unlessHiding(frame)
	}
	tag := strings.TrimSuffix(string(body), end)
	if w.hiding > 0 {
		if w.hiding--; w.edits.HasAdded(w.index-1, counts) {
			s.channels.Counted(tag)
		}
		if w.hiding > 0 {
			return nil
		}
		return wire.Append(nil, 'C', w.heldTag, end)
	}
	if w.next < len(w.found.Statements) && w.found.Statements[w.next].Index == w.index {
		s.completed(w, w.found.Statements[w.next], tag)
		w.next++
	}
	if w.edits.HasAdded(w.index, loads) {
		s.channels.Follow(channels.Load, "")
	}
	w.hiding, w.heldTag = w.edits.Added(w.index), tag
	w.index++
	return w.unlessHiding(frame)
}

func (w *watch) unlessHiding(frame []byte) []byte {
	if w.hiding > 0 {
		return nil
	}
	return frame
}

func (s *ledger) completed(w *watch, statement sqlscan.Statement, tag string) {
	kind := statement.Kind
	if strings.HasPrefix(tag, "ROLLBACK") && (kind == sqlscan.Commit || kind == sqlscan.PrepareTransaction) {
		kind = sqlscan.Rollback
	}
	switch {
	case !strings.HasPrefix(tag, tags[kind]):
		// The scanner has split the query differently from Postgres, so nothing that it found can be trusted.
		s.expect(&sqlscan.Result{Effects: sqlscan.AnyCode | sqlscan.Taints | sqlscan.ListensOpaquely})
		return
	case endsLate(statement):
		if kind != sqlscan.Commit || statement.Chain { // any other commit shows in the status
			s.channels.Postpone(verbs[kind])
		}
		return
	}
	key := ""
	if !w.noticed && isAnswerable(kind) {
		key = strings.Clone(s.knownKey(statement, w.text))
	}
	if key != "" && kind != sqlscan.Set {
		s.config.Pool.known.put(key, tag)
	}
	switch kind {
	case sqlscan.Prepare:
		s.preparedBySQL(statement, w)
	case sqlscan.Deallocate:
		if s.pins.MayRemove(pins.Statement); statement.Exact {
			s.dropStatement(statement.Name)
		}
	case sqlscan.DeallocateAll:
		s.statements.Clear()
		s.backend.cache.Clear()
	case sqlscan.Set, sqlscan.Reset, sqlscan.SetDefault, sqlscan.ResetAll:
		s.changedSetting(statement, key)
	case sqlscan.DiscardAll:
		s.discardedAll()
		s.backend.scrubbed()
	case sqlscan.Discard:
		if tag == discardSequences {
			s.sequences &^= hasDrawn
		}
	default:
		s.backend.listens = s.backend.listens || kind == sqlscan.Listen
		s.channels.Follow(verbOf(kind, statement), statement.Name)
	}
	if kind == sqlscan.DiscardAll || kind == sqlscan.Commit && (!s.channels.Opaque() || statement.Index < w.transparent) {
		s.channels.ForgetHeld()
	}
}

func (s *ledger) changedSetting(statement sqlscan.Statement, key string) {
	followed := true
	switch {
	case statement.Kind == sqlscan.ResetAll:
		s.settings.DidResetAll()
	case statement.Local:
	case !statement.Exact:
		s.settings.MayChangeAny()
	case statement.Kind == sqlscan.Set:
		if value, known := s.config.Pool.known.get(key); known {
			followed = s.settings.DidSetTo(statement.Name, value)
		} else {
			followed = s.settings.DidSet(statement.Name, key)
		}
	default:
		followed = s.settings.DidReset(statement.Name)
	}
	if !followed {
		s.expect(&sqlscan.Result{Effects: sqlscan.SetsBuiltin | sqlscan.SetsUnknown})
	}
}

// followError follows the error of a simple query. Its last statement gets no tag
// if the implicit commit fails, and yet PREPARE and DEALLOCATE are not undone.
func (s *ledger) followError(w *watch, code string) {
	if w.next == len(w.found.Statements) || w.index != w.found.Count-1 {
		return
	}
	switch last := w.found.Statements[w.next]; {
	case last.Kind != sqlscan.Prepare && last.Kind != sqlscan.Deallocate && last.Kind != sqlscan.DeallocateAll:
	case strings.HasPrefix(code, "23"), strings.HasPrefix(code, "40"), strings.HasPrefix(code, "P0"): // what fails a commit
		s.completed(w, last, tags[last.Kind])
	case w.index > 0 && code != "25P02" && code != "42P05" && code != "26000": // a deferred trigger can raise anything
		s.pins.MayCreate(pins.Statement)
		s.backend.mustClose = true
	}
}

// discardedAll follows DISCARD ALL, which commits at once.
func (s *ledger) discardedAll() {
	s.statements.Clear()
	s.channels.Follow(channels.UnlistenAll, "")
	s.channels.Follow(channels.Commit, "")
	s.settings.DidDiscardAll()
	s.pins.Scrubbed()
	s.sequences &^= hasDrawn
	s.tx.effects &^= sqlscan.SetsUnknown
}

// scrubbed follows DISCARD ALL.
func (b *Backend) scrubbed() {
	b.cache.Clear()
	b.settings, b.sequences = settings.Set{}, thisClient
}

// preparedBySQL records a PREPARE that has succeeded.
func (s *ledger) preparedBySQL(prepare sqlscan.Statement, w *watch) {
	query := w.text
	if holder := s.statements.Get(prepare.Via); holder != nil {
		query = holder.Text
	}
	if !prepare.Exact || prepare.End > len(query) {
		s.pins.MayCreate(pins.Statement) // the read-back will find a statement that cannot move
		return
	}
	// Postgres keeps the whole query as the statement's text, but only one without other statements can run again.
	if w.found.Count > 1 {
		query = strings.Clone(query[prepare.Start:prepare.End])
	}
	st := &statement{Name: prepare.Name, Text: query, Origin: prepared.SQL}
	s.scanner.rescan(st)
	s.statements.Put(st.Name, st)
	s.backend.cache.SetNamed(st.Name, st)
}
