package outbox

import (
	"encoding/hex"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/jackc/pglogrepl"
)

// A batch is full at either bound. A single larger row is a batch of its own.
const (
	batchEvents = 2000
	batchBytes  = 4 << 20
)

// format says how to read a column's text.
type format uint8

const (
	formatText format = iota
	formatJSON
	formatBytea
)

// event is one inserted row. A nil value is NULL.
type event struct {
	id, aggregate, eventType, payload, meta []byte

	// row returns all columns as a JSON object, for setting the row aside.
	row func() []byte
	// problem is why the row is to be set aside. It never quotes the payload.
	problem string
	ignored bool
	// kept is why the row stays in the table in spite of DeleteSent.
	kept string
}

func (e *event) sendable() bool { return e.problem == "" && !e.ignored }

// column is one value of a row, as text.
type column struct {
	value   []byte
	format  format
	present bool
}

// mapped holds a row's id, aggregate, type, payload and meta, in that order.
type mapped [5]column

// mappedNames leaves out the meta if it has no column.
func (s *settings) mappedNames() []string {
	if s.MetaColumn == "" {
		return []string{s.IDColumn, s.AggregateColumn, s.TypeColumn, s.PayloadColumn}
	}
	return []string{s.IDColumn, s.AggregateColumn, s.TypeColumn, s.PayloadColumn, s.MetaColumn}
}

// newEvent does the part of the mapping that is the same for all sources and destinations.
func (s *settings) newEvent(columns mapped, row func() []byte) event {
	e := event{id: columns[0].value, aggregate: columns[1].value, eventType: columns[2].value, payload: columns[3].value,
		meta: columns[4].value, row: row}
	for i, name := range s.mappedNames() {
		switch {
		case !columns[i].present:
			e.problem = fmt.Sprintf("the row has no column %q", name)
		case !utf8.Valid(columns[i].value):
			e.problem = fmt.Sprintf("column %q is not valid UTF-8", name)
		}
	}
	switch {
	case e.problem != "":
	case len(e.eventType) == 0:
		e.problem = fmt.Sprintf("column %q is null or empty", s.TypeColumn)
	case matchesAny(s.IgnoreTypes, string(e.eventType)):
		e.ignored = true
	case columns[3].format == formatJSON && string(e.payload) == "null":
		e.payload = nil // a copy made by the trigger cannot tell it from NULL
	case columns[3].format == formatBytea && len(e.payload) >= len(`\x`):
		var err error
		if e.payload, err = hex.AppendDecode([]byte{}, e.payload[len(`\x`):]); err != nil {
			e.problem = fmt.Sprintf("column %q is not in bytea's hex format", s.PayloadColumn)
		}
	}
	return e
}

// appendJSONString keeps bytes that are not UTF-8, which encoding/json would replace.
func appendJSONString(dst, text []byte) []byte {
	if text == nil {
		return append(dst, "null"...)
	}
	dst = append(dst, '"')
	for _, c := range text {
		switch {
		case c == '"' || c == '\\':
			dst = append(dst, '\\', c)
		case c < ' ':
			dst = fmt.Appendf(dst, `\u%04x`, c)
		default:
			dst = append(dst, c)
		}
	}
	return append(dst, '"')
}

// position is a place in the WAL stream.
type position struct {
	// lsn is where to resume: the end of a transaction, not its commit record, which would replay it.
	lsn pglogrepl.LSN
	// partialRows of the transaction that commits at partialLSN have been dealt with too.
	// That lets a transaction of any size be relayed in batches.
	partialLSN  pglogrepl.LSN
	partialRows int64
}

// batch is what one transaction of the relay deals with.
type batch struct {
	events []event
	bytes  int
	oldest time.Time // when the first event happened, by this machine's clock

	end     position // the checkpoint after the batch
	xids    []uint32 // the transactions of events read from the WAL
	pending []int64  // the rows of pgherald._relay_pending that events were read from
}

func (b *batch) full() bool { return len(b.events) >= batchEvents || b.bytes >= batchBytes }
