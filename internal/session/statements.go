package session

import (
	"bytes"
	"cmp"
	"regexp"
	"slices"
	"unique"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

const (
	// maxName is how much of a statement's or portal's name Postgres looks at.
	maxName = 63
	// maxStatementBytes bounds the text of one client's prepared statements.
	maxStatementBytes = 64 << 20
)

// errResultChanged is the error of Postgres, down to the routine, by which JDBC knows to prepare again.
var errResultChanged = &pgconn.PgError{Code: "0A000", Message: "cached plan must not change result type", Routine: "RevalidateCachedQuery"}

// statement is a client's prepared statement.
type statement struct {
	name  string
	text  string
	types string          // as in a Parse message; once described, all resolved
	found *sqlscan.Result // nil if it is plain
	size  int             // as counted against the limit
	// columns and shape are set once it has been described.
	columns string
	shape   unique.Handle[string]
	// dialect holds the parameters under which its text was first read, if they matter and are known.
	dialect *pairs
	// parsing is its name on the backend between its Parse and its description.
	parsing string
	// fromSQL marks one made by PREPARE; text is that whole statement.
	fromSQL bool
	// resident marks one that exists only on the current backend; bound, that such an unnamed one has been used.
	resident, bound bool
}

func (st *statement) described() bool { return st.shape != unique.Handle[string]{} }

// prepared holds a client's statements and portals.
type prepared struct {
	statements       map[string]*statement
	statementBytes   int
	residents        int
	functionsEdition uint64 // of the catalog with which they were scanned

	unnamedBody []byte     // of its Parse message; empty if there is none
	unnamed     *statement // nil if it is plain
	// unnamedInBatch is set once the open batch has decided what the unnamed statement is: unnamedOfBatch.
	unnamedInBatch bool
	unnamedOfBatch *statement

	unnamedPortal *statement
	portals       map[string]*statement
}

func (p *prepared) holdsUnnamed() bool {
	return p.unnamed != nil && p.unnamed.resident && !p.unnamed.bound
}

func statementName(name []byte) string { return string(name[:min(len(name), maxName)]) }

// setStatement binds name to st, or to nothing if that is nil.
func (s *Session) setStatement(name string, st *statement) {
	count := func(st *statement, sign int) {
		s.statementBytes += sign * st.size
		if st.resident {
			s.residents += sign
		}
	}
	if old := s.statements[name]; old != nil {
		count(old, -1)
		delete(s.statements, name)
	}
	if st != nil {
		if s.statements == nil {
			s.statements = map[string]*statement{}
		}
		st.size = len(st.text) + len(st.types)
		s.statements[name] = st
		count(st, 1)
	}
}

// dropStatement records that name is gone from the client and the backend.
func (s *Session) dropStatement(name string) (undo func()) {
	b := s.backend
	st, onBackend := s.statements[name], b.named[name]
	s.setStatement(name, nil)
	b.setNamed(name, nil)
	s.statementsChanged = true
	return func() {
		s.setStatement(name, st)
		b.setNamed(name, onBackend)
	}
}

func (s *Session) dropAllStatements() {
	s.statements, s.statementBytes, s.residents = nil, 0, 0
	s.backend.forgetStatements()
}

func (s *Session) statementLimit(more, size int) error {
	switch {
	case len(s.statements)+more > s.config.Statements:
		return wire.Errorf("54000", "too many prepared statements: a client may have %d", s.config.Statements)
	case s.statementBytes+size > maxStatementBytes:
		return wire.Errorf("54000", "too many prepared statements: a client may have %d MiB of them", maxStatementBytes>>20)
	}
	return nil
}

// parseNamed always reaches Postgres, even if the backend has the same text
// cached: errors, locks and the result's columns are those of this moment.
func (s *Session) parseNamed(m *message, name string, text, types []byte, found *sqlscan.Result) verdict {
	b := s.backend
	if !s.drainEarlierBatches() {
		return later
	}
	if s.statements[name] != nil || s.pins&pinnedByStatement != 0 && slices.Contains(s.hiddenStatements, name) {
		s.occupyName(m, name) // so that Postgres raises the error
		return s.forward(m, expectation{})
	}
	if err := s.statementLimit(1, len(text)+len(types)); err != nil {
		return s.refuse(m, err)
	}
	s.statementsChanged = true
	if !m.whole() {
		st := s.residentStatement(name, len(text) < len(m.body())-len(name)-1)
		s.setStatement(name, st)
		b.setNamed(name, st)
		return s.forward(m, expectation{hooks: &hooks{undo: func() { s.dropStatement(name) }}})
	}
	st := newStatement(name, text, types, found)
	if s.dialectIsKnown() && (!isASCII(text) || bytes.ContainsAny(text, "'")) {
		st.dialect = b.dialect
	}
	s.setStatement(name, st)
	s.busy = true
	st.parsing = b.parse(st, s.config.StatementCache)
	s.forwarded('P', expectation{hooks: &hooks{undo: func() { s.setStatement(name, nil) }}})
	given := s.parseKey(text, types)
	s.describe(m, st, b.dialect, func() { s.config.Pool.noteParsed(given) })
	return forwarded
}

func newStatement(name string, text, types []byte, found *sqlscan.Result) *statement {
	st := &statement{name: name, text: string(text), types: string(types)}
	if !found.Plain() {
		st.found = found.Clone()
	}
	return st
}

// describe learns the shape of what was just parsed as st.parsing, and caches it under that shape.
func (s *Session) describe(m *message, st *statement, dialect *pairs, described func()) {
	b, serverName, types := s.backend, st.parsing, ""
	b.send('D', "S", serverName, end)
	b.expect(m.helper('D', &hooks{
		undo: func() { st.parsing, b.garbage = "", append(b.garbage, serverName) },
		reply: func(kind byte, body []byte) {
			if kind == 't' {
				types = string(body)
				return
			}
			columns := columnsOf(body)
			shape := unique.Make(st.text + end + types + columns)
			b.store(shape, dialect, serverName)
			if st.parsing = ""; !st.described() || borrowsColumns(st.text) {
				st.types, st.columns, st.shape = types, columns, shape
			}
			if columns != st.columns {
				s.refusal = errResultChanged
			}
			st.shape = unique.Make(st.text + end + types + st.columns)
			described()
		},
	}))
}

// borrowsColumns reports whether the statement's columns are those of a cursor or another statement, which Postgres lets change.
var borrowsColumns = regexp.MustCompile(`(?i)^(\s|--.*\n|/\*([^*]|\*+[^*/])*\*+/)*(fetch|execute)\b`).MatchString

// columnsOf keeps of a RowDescription what Postgres compares: names, types and modifiers.
func columnsOf(body []byte) string {
	const origin, typeAndModifier, format = 6, 10, 2
	var kept []byte
	for rest := body[min(2, len(body)):]; len(rest) > 0; {
		size := bytes.IndexByte(rest, 0) + 1
		if size == 0 || len(rest) < size+origin+typeAndModifier+format {
			break
		}
		kept = append(append(kept, rest[:size]...), rest[size+origin:][:typeAndModifier]...)
		rest = rest[size+origin+typeAndModifier+format:]
	}
	return string(kept)
}

// prepareOnBackend is the step that makes st usable. The name is empty if it is the client's own.
func (s *Session) prepareOnBackend(m *message, st *statement) (serverName string, done bool) {
	b := s.backend
	switch {
	case st.parsing != "":
		return st.parsing, true
	case st.fromSQL || st.resident || b.named[st.name] == st:
		return "", b.named[st.name] == st || s.drainEarlierBatches() && s.materialize(m, st, false)
	}
	dialect := cmp.Or(st.dialect, b.dialect)
	if serverName = b.lookUp(st.shape, dialect); serverName != "" {
		return serverName, true
	}
	// The client decodes rows by the description that it once got, so the Bind waits until the new one is known to match.
	if !s.drainEarlierBatches() {
		return "", false
	}
	if !s.dialectIsKnown() && !dialect.equal(b.dialect) {
		st.dialect = nil // there would be no way back from it
		return s.prepareOnBackend(m, st)
	}
	s.switchDialect(m, b.dialect, dialect)
	s.busy = true
	st.parsing = b.parse(st, s.config.StatementCache)
	b.expect(m.helper('P', nil))
	s.describe(m, st, dialect, func() {})
	s.switchDialect(m, dialect, b.dialect)
	s.drain()
	return "", false
}

// dialectIsKnown is false after a statement of the open batch, which may have changed it: Postgres reports that only at the Sync.
func (s *Session) dialectIsKnown() bool { return !s.executedInBatch }

func (s *Session) switchDialect(m *message, from, to *pairs) {
	var statements []string
	for _, p := range to.all() {
		if old, _ := from.get(p.Name); old != p.Value {
			statements = append(statements, setSQL(p, true))
		}
	}
	if len(statements) > 0 {
		s.runInline(m, statements, func() {})
	}
}

// deferParse answers a Parse without a backend, when none is free and the pool
// has seen Postgres accept the same one. Programs such as pgbench prepare
// synchronously on the thread that also serves the clients who hold the
// backends, and would wait for themselves.
func (s *Session) deferParse(name, text, types []byte) bool {
	if s.backend != nil || s.batchOpen || !s.syncFollows || s.statements[statementName(name)] != nil || s.statementLimit(1, len(text)+len(types)) != nil ||
		!s.host.Exhausted() || !s.config.Pool.hasParsed(s.parseKey(text, types)) {
		return false
	}
	st := newStatement(statementName(name), text, types, s.scan(text, true))
	s.setStatement(st.name, st)
	s.send('1')
	s.batchOpen = true
	return true
}

func (s *Session) parseKey(text, types []byte) uint64 {
	return s.config.Pool.hash(s.settings.key(), text, types)
}
