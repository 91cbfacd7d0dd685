package session

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/internal/sqlscan"
)

// A function can do to a session whatever a statement can, and its call shows
// none of it. So a pool keeps a list of the functions whose source, or whose
// callees' source, has such effects, and the scanner looks out for their names.

const (
	maxFunctions = 2000 // of one round
	maxSource    = 128 << 10
	maxCallDepth = 5

	// suspects narrows down, in Postgres, the sources that are worth scanning here.
	suspects = `\m(set_config|(un)?listen|pg_listening_channels|pg_(try_)?advisory_(un)?lock\w*|temp|temporary|pg_temp|setseed|` +
		`dblink_connect\w*|deallocate|prepare|hold|load|(re)?set)\M`
	// userFunctions has those that initdb did not create.
	userFunctions = " FROM pg_catalog.pg_proc p WHERE p.oid>=16384"
)

// catalog is an immutable list of functions.
type catalog struct {
	version     uint64 // of Shared.functionsWanted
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

// knowFunctions is the step after which the pool's list is recent. If Postgres will not tell, the old list stays.
func (s *Session) knowFunctions() bool {
	pool := s.config.Pool
	old, version := pool.catalog.Load(), pool.functionsWanted.Load()
	if old != nil && old.version == version || s.functionsChecked {
		return true
	}
	if !s.drain() {
		return false
	}
	fresh := catalog{version: version}
	if old != nil {
		fresh.fingerprint, fresh.functions = old.fingerprint, old.functions
	}
	s.functionsChecked = true
	s.askQuietly("SELECT pg_catalog.sum(pg_catalog.hashtext(p.oid::pg_catalog.text||' '||p.xmin::pg_catalog.text))"+userFunctions, func(rows [][]string, err error) {
		if err != nil || len(rows) != 1 || rows[0][0] == fresh.fingerprint {
			pool.catalog.Store(&fresh)
			return
		}
		s.readFunctions(suspects, maxCallDepth, sqlscan.Functions{}, func(functions sqlscan.Functions, err error) {
			if err == nil {
				fresh.fingerprint, fresh.functions = rows[0][0], functions
			}
			pool.catalog.Store(&fresh)
		})
	})
	return false
}

// readFunctions scans the sources that match pattern, and then those that mention what it has found.
func (s *Session) readFunctions(pattern string, depth int, known sqlscan.Functions, done func(sqlscan.Functions, error)) {
	query := "SELECT " + hexOf("proname::pg_catalog.text") + "," + hexOf("pg_catalog.left(source,"+strconv.Itoa(maxSource)+")") +
		" FROM (SELECT proname, CASE WHEN prosrc='' THEN pg_catalog.pg_get_functiondef(p.oid) ELSE prosrc END AS source" + userFunctions +
		" AND prolang IN (SELECT oid FROM pg_catalog.pg_language WHERE lanname IN ('sql','plpgsql')) OFFSET 0) f WHERE source~*" +
		textValue(pattern) + " LIMIT " + strconv.Itoa(maxFunctions)
	s.askQuietly(query, func(rows [][]string, err error) {
		changed := map[string]bool{}
		for _, row := range rows {
			name := fromHex(row[0])
			if known.Learn(name, []byte(fromHex(row[1]))) {
				changed[regexp.QuoteMeta(name)] = true
			}
		}
		if err != nil || len(changed) == 0 || depth == 0 {
			done(known, err)
			return
		}
		s.readFunctions("("+strings.Join(slices.Sorted(maps.Keys(changed)), "|")+`)"?\s*\(`, depth-1, known, done)
	})
}
