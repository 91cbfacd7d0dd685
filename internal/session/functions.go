package session

import (
	"maps"
	"slices"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// A function can do to a session whatever a statement can, and its call shows
// none of it. So a pool keeps a list of the functions whose source, or whose
// callees' source, has such effects, and the scanner looks out for their names
// and for those of the tables and views that call them.

const (
	maxFunctions = 2000 // of one round
	maxSource    = 128 << 10
	maxCallDepth = 5
)

// catalog is an immutable list of functions.
type catalog struct {
	version     uint64 // of Shared.functionsWanted
	edition     uint64 // changes with functions
	fingerprint string
	functions   sqlscan.Functions
}

// CheckFunctions makes the next transaction look whether functions have changed.
func (p *Shared) CheckFunctions() { p.functionsWanted.Add(1) }

func (p *Shared) functions() sqlscan.Functions {
	if c := p.catalog.Load(); c != nil {
		return c.functions
	}
	return nil
}

// rescan brings what is known of the client's statements up to date with the pool's list.
func (s *Session) rescan() {
	c := s.config.Pool.catalog.Load()
	if c == nil || c.edition == s.functionsEdition {
		return
	}
	s.functionsEdition = c.edition
	if s.unnamed == nil && len(s.unnamedBody) > 0 {
		text, types, _ := wire.CutString(s.unnamedBody[1:])
		s.unnamed = &statement{text: string(text), types: string(types)}
	}
	if s.unnamed != nil {
		s.scanStatement(s.unnamed)
	}
	for _, st := range s.statements {
		s.scanStatement(st)
	}
}

func (s *Session) scanStatement(st *statement) {
	if st.resident {
		return
	}
	var scanner sqlscan.Scanner
	scanner.Reset(s.dialect, s.config.Pool.functions())
	scanner.Write([]byte(st.text))
	found := s.review(scanner.End())
	if st.fromSQL {
		found.Statements = nil // its PREPARE has run
	}
	if st.found = nil; !found.Plain() {
		st.found = found.Clone()
	}
}

// knowFunctions is the step after which the pool's list is recent. If Postgres will not tell, the old list stays.
func (s *Session) knowFunctions() bool {
	pool := s.config.Pool
	old, version := pool.catalog.Load(), pool.functionsWanted.Load()
	// A query of ours would destroy an unnamed statement that is too long to prepare again.
	if old != nil && old.version == version || s.functionsChecked || s.holdsUnnamed() {
		s.rescan()
		return true
	}
	if !s.drain() {
		return false
	}
	fresh := catalog{version: version}
	if old != nil {
		fresh.edition, fresh.fingerprint, fresh.functions = old.edition, old.fingerprint, old.functions
	}
	s.functionsChecked = true
	s.askCatalog(fingerprintQuery(old), func(rows [][]string, err error) {
		if err != nil || len(rows) != 1 || rows[0][0] == fresh.fingerprint {
			pool.catalog.Store(&fresh)
			return
		}
		s.readFunctions(suspectsQuery(), maxCallDepth, sqlscan.Functions{}, func(functions sqlscan.Functions, err error) {
			if err == nil {
				fresh.edition, fresh.fingerprint, fresh.functions = version+1, rows[0][0], functions
			}
			pool.catalog.Store(&fresh)
		})
	})
	return false
}

// readFunctions scans the sources that query returns, and then those that use what it has found.
func (s *Session) readFunctions(query string, depth int, known sqlscan.Functions, done func(sqlscan.Functions, error)) {
	s.askCatalog(query, func(rows [][]string, err error) {
		changed := map[string]bool{}
		for _, row := range rows {
			name := fromHex(row[0])
			if known.LearnUse(name, uses[row[2]], []byte(fromHex(row[1]))) {
				changed[name] = true
			}
		}
		if err != nil || len(changed) == 0 || depth == 0 {
			done(known, err)
			return
		}
		s.readFunctions(usersQuery(slices.Sorted(maps.Keys(changed))), depth-1, known, done)
	})
}

// askCatalog rules out the plans that wrong estimates make slow: on a large schema, only hash joins stay linear.
func (s *Session) askCatalog(query string, done func(rows [][]string, err error)) {
	s.askQuietly("SET LOCAL jit TO off;SET LOCAL enable_nestloop TO off;"+query, done)
}
