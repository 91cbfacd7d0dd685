package catalog

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// errDropped is for a row of which a part is missing, because its object was dropped during the query.
var errDropped = errors.New("objects keep being dropped while they are read")

// isDrop reports whether an error may come from an object that the query's snapshot has, and Postgres's caches no longer.
func isDrop(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	if !refused {
		return errors.Is(err, errDropped)
	}
	switch refusal.Code {
	case "XX000", "42P01", "42703", "42704", "42883", "3F000": // "cache lookup failed" and "could not open relation" are internal errors
		return true
	}
	return false
}

// connection runs each query as a prepared statement. The zero value is closed.
type connection struct {
	pg       *pgconn.PgConn
	prepared map[string]string // names by SQL
}

func (c *connection) isOpen() bool { return c.pg != nil && !c.pg.IsClosed() }

func (c *connection) close() {
	if c.pg != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = c.pg.Close(ctx) // the socket is closed whatever happens
	}
	*c = connection{}
}

// row has its values in binary format, and is valid until the next.
type row [][]byte

func (r row) text(column int) string { return string(r[column]) }
func (r row) flag(column int) bool   { return len(r[column]) == 1 && r[column][0] == 1 }
func (r row) id(column int) uint32   { return binary.BigEndian.Uint32(r[column]) }

// ids reads an array of values of four bytes, none of them NULL. An array that is NULL is empty.
func (r row) ids(column int) []uint32 {
	const headerSize, lengthSize, elementSize = 20, 4, 8
	elements := r[column][min(headerSize, len(r[column])):]
	ids := make([]uint32, 0, len(elements)/elementSize)
	for element := range slices.Chunk(elements, elementSize) {
		ids = append(ids, binary.BigEndian.Uint32(element[lengthSize:]))
	}
	return ids
}

func (c *connection) query(ctx context.Context, sql string, each func(row), arguments ...string) error {
	name, known := c.prepared[sql]
	if !known {
		name = "catalog" + strconv.Itoa(len(c.prepared))
		if _, err := c.pg.Prepare(ctx, name, sql, nil); err != nil {
			return err
		}
		c.prepared[sql] = name
	}
	values := make([][]byte, len(arguments))
	for i, argument := range arguments {
		values[i] = append([]byte{}, argument...) // nil would be NULL
	}
	const binaryFormat = 1
	rows := c.pg.ExecPrepared(ctx, name, values, nil, []int16{binaryFormat})
	for rows.NextRow() {
		each(rows.Values())
	}
	_, err := rows.Close()
	return err
}

var elementEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// array returns the text of an array, as an argument.
func array(elements []string) string {
	quoted := make([]string, len(elements))
	for i, element := range elements {
		quoted[i] = `"` + elementEscapes.Replace(element) + `"`
	}
	return "{" + strings.Join(quoted, ",") + "}"
}
