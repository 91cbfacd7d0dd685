package session

import (
	"cmp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/pgtext"
	"github.com/pgherald/pgherald/internal/session/pipeline"
	"github.com/pgherald/pgherald/internal/session/prepared"
	"github.com/pgherald/pgherald/internal/session/settings"
	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// errResultChanged is the error of Postgres, down to the routine, by which JDBC knows to prepare again.
var errResultChanged = &pgconn.PgError{Code: "0A000", Message: "cached plan must not change result type", Routine: "RevalidateCachedQuery"}

func newStatement(name, text, types []byte, found *sqlscan.Result) *statement {
	return &statement{Name: string(prepared.Cut(name)), Text: string(text), Types: string(types), Found: kept(found)}
}

// dropStatement records that name is gone from the client and the backend.
func (s *Session) dropStatement(name string) (undo func()) {
	undoClient, undoBackend := s.statements.Put(name, nil), s.backend.cache.SetNamed(name, nil)
	s.tx.unanswered |= changesStatements
	return func() {
		undoClient()
		undoBackend()
	}
}

func (s *Session) dialect() prepared.Dialect { return prepared.Dialect(s.settings.Dialect()) }

// knowsDialect is false after a statement of the open batch, which may have changed it: Postgres reports that only at the Sync.
func (s *Session) knowsDialect() bool { return s.tx.batch != batchExecuted }

// parseNamed always reaches Postgres, even if the backend has the same text
// cached: errors, locks and the result's columns are those of this moment.
func (s *Session) parseNamed(m *message, st *statement) outcome {
	b := s.backend
	if o := s.drainEarlierBatches(); o != done {
		return o
	}
	if s.statements.Get(st.Name) != nil || s.pins.HasStatement(st.Name) {
		s.occupyName(m, st.Name) // so that Postgres raises the error
		return s.forward(m, request{})
	}
	if err := s.statements.Admit(1, len(st.Text)); err != nil {
		return s.fail(err)
	}
	s.tx.unanswered |= changesStatements
	if !m.whole() {
		st = s.residentStatement(st.Name)
		s.statements.Put(st.Name, st)
		b.cache.SetNamed(st.Name, st)
		return s.forward(m, request{Hooks: pipeline.Undoing(func() { s.dropStatement(st.Name) })})
	}
	if s.knowsDialect() && (!pgtext.IsASCII(st.Text) || strings.Contains(st.Text, "'")) {
		st.Dialect = s.dialect()
	}
	given := parseKey(s.settings.Current(), st.Text, st.Types)
	st.Parsing = b.newStatement(s.config.StatementCache)
	b.Send('P', st.Parsing, end, st.Text, end, st.Types)
	s.forwarded('P', request{Hooks: pipeline.Undoing(s.statements.Put(st.Name, st))})
	s.describe(m, st, s.dialect(), func() { s.config.Pool.parsed.put(given, struct{}{}) })
	return done
}

// describe learns the shape of what was just parsed as st.Parsing, and caches it under that shape.
func (s *Session) describe(m *message, st *statement, dialect prepared.Dialect, described func()) {
	b, serverName, types := s.backend, st.Parsing, ""
	b.Describe(serverName, m.note(), &pipeline.Hooks{
		Undo: func() {
			st.Parsing = ""
			b.cache.Abandon(serverName)
		},
		Reply: func(kind byte, body []byte) {
			if kind == 't' {
				types = string(body)
				return
			}
			shape, same := st.Described(types, body)
			b.cache.Store(shape, dialect, 0, serverName)
			if st.Parsing = ""; !same {
				s.in.refusal = errResultChanged
			}
			described()
		},
	})
}

// prepareOnBackend is the step that makes st usable. The name is empty if it is the client's own.
func (s *Session) prepareOnBackend(m *message, st *statement) (serverName string, o outcome) {
	b := s.backend
	if st.Parsing != "" || b.cache.Named(st.Name) == st {
		return st.Parsing, done
	}
	if st.Origin != prepared.Parsed {
		return "", s.materialize(m, st, false)
	}
	current := s.dialect()
	dialect := cmp.Or(st.Dialect, current)
	if serverName = b.cache.LookUp(st.Shape(), dialect, 0); serverName != "" {
		return serverName, done
	}
	// The client decodes rows by the description that it once got, so the Bind waits until the new one is known to match.
	if o = s.drainEarlierBatches(); o != done {
		return "", o
	}
	if !s.knowsDialect() && dialect != current {
		st.Dialect = prepared.Dialect{} // there would be no way back from it
		return s.prepareOnBackend(m, st)
	}
	s.switchDialect(m, current, dialect)
	s.tx.begun, st.Parsing = true, b.newStatement(s.config.StatementCache)
	b.Parse(st.Parsing, st.Text, st.Types, m.note(), nil)
	s.describe(m, st, dialect, func() {})
	s.switchDialect(m, dialect, current)
	return "", s.drain()
}

func (s *Session) switchDialect(m *message, from, to prepared.Dialect) {
	if statements := settings.Switch(settings.Set(from), settings.Set(to)); len(statements) > 0 {
		s.backend.Inline(statements, m.note(), nil, func() {})
	}
}

// parseOnce prepares a statement for m alone, and returns its name.
func (s *Session) parseOnce(m *message, text, types string) string {
	b := s.backend
	name := b.newStatement(s.config.StatementCache)
	b.Parse(name, text, types, m.note(), nil)
	b.cache.Abandon(name)
	return name
}

// canDeferParse reports whether a Parse may be answered without a backend: none is free, and the pool
// has seen Postgres accept the same one. Programs such as pgbench prepare synchronously on the
// thread that also serves the clients who hold the backends, and would wait for themselves.
func (s *Session) canDeferParse(m *message, name, text, types []byte) bool {
	if s.backend != nil || s.tx.batch != noBatch || !m.syncFollows() || s.lookUp(name) != nil || s.statements.Admit(1, len(text)) != nil || !s.host.Exhausted() {
		return false
	}
	_, accepted := s.config.Pool.parsed.get(parseKey(s.settings.Current(), string(text), string(types)))
	return accepted
}

func (s *Session) deferParse(st *statement) outcome {
	s.statements.Put(st.Name, st)
	s.send('1')
	s.tx.batch = batchOpen
	return done
}
