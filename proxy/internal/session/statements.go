package session

import (
	"cmp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// preparer has the steps that make the client's prepared statements exist on its backend.
type preparer struct{ *relay }

// errResultChanged is the error of Postgres, down to the routine, by which JDBC knows to prepare again.
var errResultChanged = &pgconn.PgError{Code: "0A000", Message: "cached plan must not change result type", Routine: "RevalidateCachedQuery"}

// hasLiterals reports whether the dialect may matter to a statement.
func hasLiterals(st *statement) bool {
	return !pgtext.IsASCII(st.Text) || strings.Contains(st.Text, "'")
}

// parseNamed always reaches Postgres, even if the backend has the same text
// cached: errors, locks and the result's columns are those of this moment.
func (s preparer) parseNamed(m *message, st *statement) outcome {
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
	if s.knowsDialect() && hasLiterals(st) {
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
func (s preparer) describe(m *message, st *statement, dialect prepared.Dialect, described func()) {
	b, serverName, types, edition := s.backend, st.Parsing, "", uint64(0)
	if !s.knowsDialect() && s.tx.effects.Has(sqlscan.SetsDialect) && hasLiterals(st) {
		edition = b.leases // it may have been read in another dialect, and then must serve no other client
	}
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
			b.cache.Store(shape, dialect, edition, serverName)
			if st.Parsing = ""; !same {
				s.in.refusal = errResultChanged
			}
			described()
		},
	})
}

// prepareOnBackend is the step that makes st usable. The name is empty if it is the client's own.
func (s preparer) prepareOnBackend(m *message, st *statement) (serverName string, o outcome) {
	b := s.backend
	if st.Parsing != "" || b.cache.Named(st.Name) == st {
		return st.Parsing, done
	}
	if st.Origin != prepared.Parsed {
		return "", s.materialize(m, st, false)
	}
	current := s.dialect()
	dialect := cmp.Or(st.Dialect, current)
	for _, edition := range [...]uint64{0, b.leases} {
		if serverName = b.cache.LookUp(st.Shape(), dialect, edition); serverName != "" {
			return serverName, done
		}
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

func (s preparer) switchDialect(m *message, from, to prepared.Dialect) {
	if statements := settings.Switch(settings.Set(from), settings.Set(to)); len(statements) > 0 {
		s.backend.Inline(statements, m.note(), nil, func() {})
	}
}

// parseOnce prepares a statement for m alone, and returns its name.
func (s preparer) parseOnce(m *message, text, types string) string {
	b := s.backend
	name := b.newStatement(s.config.StatementCache)
	b.Parse(name, text, types, m.note(), nil)
	b.cache.Abandon(name)
	return name
}

// canDeferParse reports whether a Parse may be answered without a backend: none is free, and the pool
// has seen Postgres accept the same one. Programs such as pgbench prepare synchronously on the
// thread that also serves the clients who hold the backends, and would wait for themselves.
func (s preparer) canDeferParse(m *message, name, text, types []byte) bool {
	if s.backend != nil || s.tx.batch != noBatch || !m.syncFollows() || s.lookUp(name) != nil || s.statements.Admit(1, len(text)) != nil || !s.host.Exhausted() {
		return false
	}
	_, accepted := s.config.Pool.parsed.get(parseKey(s.settings.Current(), string(text), string(types)))
	return accepted
}

func (s preparer) deferParse(st *statement) outcome {
	s.statements.Put(st.Name, st)
	s.send('1')
	s.tx.batch = batchOpen
	return done
}

// restoreUnnamed makes the backend's unnamed statement the client's, or absent.
func (s preparer) restoreUnnamed(m *message) {
	b, unnamed := s.backend, &s.statements.Unnamed
	st, body := unnamed.Accepted()
	switch unnamed.Decide(st); {
	case unnamed.OnBackend():
	case len(body) == 0:
		b.Close("", nil)
	default:
		b.Send('P', string(body))
		b.Expect(request{Kind: 'P', Hidden: true, Note: m.note(), Hooks: pipeline.Then(func() { unnamed.SetOnBackend(true) })})
	}
}
