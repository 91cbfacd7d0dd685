// Package utf8sql passes text through an application's connection as UTF-8, whatever its client_encoding.
//
// pgx sets none, so Postgres takes a Go string for text in the database's encoding: in WIN1252, "ë" is stored as "Ã«".
// Bytes are never converted. So text travels as bytea, and the statement names its encoding.
package utf8sql

import (
	"context"
	"database/sql"
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

type (
	pgxDB interface {
		Query(context.Context, string, ...any) (pgx.Rows, error)
		QueryRow(context.Context, string, ...any) pgx.Row
	}
	sqlDB interface {
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
		QueryRowContext(context.Context, string, ...any) *sql.Row
	}
)

// Query is db.Query for a statement that takes each string as a value of the type text.
func Query(ctx context.Context, db pgxDB, statement string, args ...any) (pgx.Rows, error) {
	statement, args = convert(statement, args)
	return db.Query(ctx, statement, args...)
}

// QueryRow is to db.QueryRow as [Query] is to db.Query.
func QueryRow(ctx context.Context, db pgxDB, statement string, args ...any) pgx.Row {
	statement, args = convert(statement, args)
	return db.QueryRow(ctx, statement, args...)
}

// QuerySQL is [Query] for database/sql.
func QuerySQL(ctx context.Context, db sqlDB, statement string, args ...any) (*sql.Rows, error) {
	statement, args = convert(statement, args)
	return db.QueryContext(ctx, statement, args...)
}

// QueryRowSQL is [QueryRow] for database/sql.
func QueryRowSQL(ctx context.Context, db sqlDB, statement string, args ...any) *sql.Row {
	statement, args = convert(statement, args)
	return db.QueryRowContext(ctx, statement, args...)
}

var parameter = regexp.MustCompile(`\$\d+`)

// convert leaves ASCII alone, which is the same in every encoding.
func convert(statement string, args []any) (string, []any) {
	if !slices.ContainsFunc(args, needsConversion) {
		return statement, args
	}
	converted := slices.Clone(args)
	statement = parameter.ReplaceAllStringFunc(statement, func(name string) string {
		place, _ := strconv.Atoi(name[1:]) // the pattern admits only digits
		if !needsConversion(args[place-1]) {
			return name
		}
		converted[place-1] = []byte(args[place-1].(string))
		// The encoding's name has the collation C. A function would inherit that, and could then use no index on text.
		return "(pg_catalog.convert_from(" + name + `, 'UTF8') COLLATE pg_catalog."default")`
	})
	return statement, converted
}

func needsConversion(arg any) bool {
	text, _ := arg.(string)
	return strings.ContainsFunc(text, func(r rune) bool { return r > unicode.MaxASCII })
}

// Column returns the expression that selects text or JSON for [RowTo].
func Column(expression string) string {
	return "pg_catalog.convert_to((" + expression + ")::text, 'UTF8')"
}

// Columns is [Column] for each name of a list such as "kind, args".
func Columns(list string) string {
	names := strings.Split(list, ", ")
	for i, name := range names {
		names[i] = Column(name)
	}
	return strings.Join(names, ", ")
}

// RowTo is pgx.RowToStructByPos for a row in which some fields come from [Column].
func RowTo[T any](row pgx.CollectableRow) (T, error) { return pgx.RowToStructByPos[T](textRow{row}) }

type textRow struct{ pgx.CollectableRow }

func (r textRow) Scan(targets ...any) error {
	targets = slices.Clone(targets)
	for i, field := range r.FieldDescriptions() {
		if field.DataTypeOID == pgtype.ByteaOID {
			targets[i] = textScanner{targets[i]}
		}
	}
	return r.CollectableRow.Scan(targets...)
}

// textScanner fills a string with the text, and anything else with its JSON. NULL leaves the target as it is.
type textScanner struct{ target any }

func (s textScanner) ScanBytes(text []byte) error {
	if text == nil {
		return nil
	}
	switch target := s.target.(type) {
	case *string:
		*target = string(text)
	case **string:
		*target = new(string(text))
	default:
		return json.Unmarshal(text, target)
	}
	return nil
}
