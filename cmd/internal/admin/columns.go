package admin

import (
	"encoding/binary"
	"reflect"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
)

// column holds text, given as strings, or bigints, given as any integer or as bool.
type column struct {
	name    string
	numeric bool
}

// columns reads a list of names, in which # marks the numbers.
func columns(names string) (list []column) {
	for name := range strings.FieldsSeq(names) {
		name, numeric := strings.CutPrefix(name, "#")
		list = append(list, column{name, numeric})
	}
	return list
}

func (c column) describe(format int16) pgproto3.FieldDescription {
	field := pgproto3.FieldDescription{Name: []byte(c.name), DataTypeOID: pgtype.TextOID, DataTypeSize: -1, TypeModifier: -1, Format: format}
	if c.numeric {
		field.DataTypeOID, field.DataTypeSize = pgtype.Int8OID, 8
	}
	return field
}

// encode returns nil for NULL.
func encode(value any, format int16) []byte {
	var number int64
	switch value := value.(type) {
	case nil:
		return nil
	case string:
		return []byte(monitor.Printable(value))
	case bool:
		if value {
			number = 1
		}
	default:
		number = reflect.ValueOf(value).Convert(reflect.TypeFor[int64]()).Int()
	}
	if format == pgproto3.BinaryFormat {
		return binary.BigEndian.AppendUint64(nil, uint64(number))
	}
	return strconv.AppendInt(nil, number, 10)
}
