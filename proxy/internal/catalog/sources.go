package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// LoginTrigger is the name under which a view has the effects of the login event triggers.
const LoginTrigger = "login trigger"

const (
	maxSource  = 1 << 20  // of one function; a longer one counts as doing anything
	maxSources = 64 << 20 // of one query
	maxDepth   = 32       // of functions that call each other, and of relations that lead to them
)

var errCutShort = errors.New("the database has too much code, or calls that are nested too deeply")

// knownNames are the functions of extensions and the system views whose effects the scanner knows by their names.
var knownNames = []string{"dblink_connect", "dblink_connect_u", "set_limit", "pg_settings", "pg_prepared_statements"}

// source is code that the use of a name runs.
type source struct {
	name, text string
	use        sqlscan.Use // none for a function that leaves a session's state in plans
}

// sources is the connection, and what it has last read.
type sources struct {
	conn         *pgconn.PgConn
	fingerprint  string
	extensions   []string
	code, links  []source
	privatePlans bool
	functions    sqlscan.Functions
}

func (s *sources) close() {
	if s.conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = s.conn.Close(ctx) // the socket is closed whatever happens
		s.conn = nil
	}
}

// read returns the list. With an error it returns as much as it knows, or nil.
func (s *sources) read(ctx context.Context, connect func(context.Context) (*pgconn.PgConn, error)) (functions sqlscan.Functions, err error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if s.conn != nil {
		if functions, err = s.readChanges(ctx); !s.conn.IsClosed() {
			return functions, err
		}
		s.close()
	}
	if s.conn, err = connect(ctx); err != nil {
		return nil, err
	}
	results, err := s.conn.Exec(ctx, sessionSQL).ReadAll()
	if err != nil {
		s.close()
		return nil, err
	}
	s.extensions = strings.Fields(string(results[len(results)-1].Rows[0][0]))
	return s.readChanges(ctx)
}

func (s *sources) readChanges(ctx context.Context) (sqlscan.Functions, error) {
	result := s.conn.ExecParams(ctx, fingerprintSQL, nil, nil, nil, nil).Read()
	if result.Err != nil {
		return nil, result.Err
	}
	if fingerprint := string(result.Rows[0][0]); fingerprint != s.fingerprint {
		code, err := s.query(ctx, codeSQL)
		if err != nil {
			return nil, err
		}
		s.fingerprint, s.code, s.functions = fingerprint, code, nil
		s.privatePlans = slices.ContainsFunc(code, func(c source) bool { return c.use == 0 })
	}
	if s.functions != nil {
		if links, err := s.linksTo(ctx, s.functions); err != nil || slices.Equal(links, s.links) {
			return s.functions, err
		}
	}
	s.functions, s.links = nil, nil
	functions := sqlscan.Functions{}
	for range maxDepth {
		if !learn(functions, slices.Concat(s.code, s.links)) {
			break
		}
		links, err := s.linksTo(ctx, functions)
		if err != nil {
			return nil, err
		}
		if slices.Equal(links, s.links) {
			s.functions = functions
			return functions, nil
		}
		s.links = links
	}
	return functions, errCutShort
}

// learn scans the sources until they have nothing more to teach, and reports whether it has got that far.
func learn(functions sqlscan.Functions, list []source) bool {
	for range maxDepth {
		news := false
		for _, code := range list {
			news = code.use != 0 && functions.LearnUse(code.name, code.use, []byte(code.text)) || news
		}
		if !news {
			return true
		}
	}
	return false
}

func (s *sources) linksTo(ctx context.Context, functions sqlscan.Functions) ([]source, error) {
	return s.query(ctx, linksSQL(pgtext.Array(slices.Concat(knownNames, slices.Sorted(maps.Keys(functions))))))
}

var uses = map[string]sqlscan.Use{"called": sqlscan.Called, "written": sqlscan.Written, "named": sqlscan.Named}

func (s *sources) query(ctx context.Context, sql string) (list []source, err error) {
	rows, size := s.conn.ExecParams(ctx, sql, nil, nil, nil, nil), 0
	for size <= maxSources && rows.NextRow() {
		row := rows.Values()
		if len(row[1]) > maxSource {
			row[1] = []byte(anyCode)
		}
		list = append(list, source{string(row[0]), string(row[1]), uses[string(row[2])]})
		size += len(row[0]) + len(row[1])
	}
	if _, err = rows.Close(); err == nil && size > maxSources {
		err = errCutShort
	}
	return list, err
}
