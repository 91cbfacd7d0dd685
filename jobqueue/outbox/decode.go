package outbox

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgtype"
)

// decoder turns pgoutput's messages into events and positions. It does no I/O.
type decoder struct {
	settings *settings
	table    uint32
	formats  map[uint32]format // by type
	layout   *layout

	resume  position // the checkpoint at which the stream began
	lsn     pglogrepl.LSN
	current *pglogrepl.BeginMessage // nil between transactions
	rows    int64                   // of the current transaction so far
	moved   []byte                  // the id of the next insert, if an UPDATE is moving that row between partitions
	piece   batch                   // read and not yet handed on
}

// layout is the table's columns at one place in the stream.
type layout struct {
	names   []string
	formats []format
	places  [5]int // of the mapped columns; -1 for one that is missing
}

// errDiverged means that the stream is not the one in which the checkpoint was made.
var errDiverged = errors.New("the stream does not continue the transaction that was relayed in part")

func newDecoder(settings *settings, table uint32, resume position) *decoder {
	return &decoder{
		settings: settings, table: table, resume: resume, lsn: resume.lsn,
		formats: map[uint32]format{pgtype.JSONOID: formatJSON, pgtype.JSONBOID: formatJSON, pgtype.ByteaOID: formatBytea},
	}
}

// keepalive reports whether the position has advanced, and take is due.
func (d *decoder) keepalive(sent pglogrepl.LSN) bool {
	if d.current != nil || sent <= d.lsn {
		return false
	}
	d.lsn = sent
	return true
}

// decode reports whether take is due: at a commit, and within a transaction that fills a batch.
func (d *decoder) decode(data pglogrepl.XLogData) (bool, error) {
	if len(data.WALData) == 0 {
		return false, errors.New("empty replication message")
	}
	message, err := pglogrepl.Parse(data.WALData)
	if err != nil {
		return false, fmt.Errorf("decode the WAL at %s: %w", data.WALStart, err)
	}
	switch m := message.(type) {
	case *pglogrepl.TypeMessage:
		// A domain is described by its base type, and pg_catalog by the empty string.
		if m.Namespace == "" {
			d.formats[m.DataType] = formatOfType(m.Name)
		}
	case *pglogrepl.RelationMessage:
		if m.RelationID == d.table {
			d.layout = d.newLayout(m)
		}
	case *pglogrepl.BeginMessage:
		d.current, d.rows, d.moved = m, 0, nil
	case *pglogrepl.LogicalDecodingMessage:
		if m.Transactional && m.Prefix == objectName(d.settings.Name) {
			d.moved = append([]byte{}, m.Content...)
		}
	case *pglogrepl.InsertMessage:
		if m.RelationID == d.table {
			err := d.insert(m.Tuple.Columns, data)
			return d.piece.full(), err
		}
	case *pglogrepl.CommitMessage:
		if d.resume.partialRows > 0 && m.CommitLSN >= d.resume.partialLSN {
			if m.CommitLSN != d.resume.partialLSN || d.rows < d.resume.partialRows {
				return false, errDiverged
			}
			d.resume = position{}
		}
		d.current, d.lsn = nil, max(d.lsn, m.TransactionEndLSN)
		return true, nil
	}
	return false, nil
}

func formatOfType(name string) format {
	switch name {
	case "json", "jsonb":
		return formatJSON
	case "bytea":
		return formatBytea
	}
	return formatText
}

func (d *decoder) newLayout(relation *pglogrepl.RelationMessage) *layout {
	l := &layout{places: [5]int{-1, -1, -1, -1, -1}}
	for place, c := range relation.Columns {
		l.names = append(l.names, c.Name)
		l.formats = append(l.formats, d.formats[c.DataType])
		for i, name := range d.settings.mappedNames() {
			if name == c.Name {
				l.places[i] = place
			}
		}
	}
	return l
}

func (d *decoder) insert(values []*pglogrepl.TupleDataColumn, data pglogrepl.XLogData) error {
	l := d.layout
	if d.current == nil || l == nil || len(values) != len(l.names) {
		return fmt.Errorf("the insert at %s does not fit the messages before it", data.WALStart)
	}
	d.rows++
	moved := d.moved
	d.moved = nil
	if d.resume.partialRows > 0 {
		if d.current.FinalLSN != d.resume.partialLSN {
			return errDiverged
		}
		if d.rows <= d.resume.partialRows {
			return nil
		}
	}
	var columns mapped
	for i, place := range l.places {
		// An insert carries its TOASTed values. Were one left out, it must not pass for NULL.
		if place >= 0 && values[place].DataType != pglogrepl.TupleDataTypeToast {
			columns[i] = column{value: values[place].Data, format: l.formats[place], present: true}
		}
	}
	if moved != nil && bytes.Equal(moved, columns[0].value) {
		return nil
	}
	if len(d.piece.events) == 0 {
		// Both times are the server's, so its clock need not agree with ours.
		d.piece.oldest = time.Now().Add(d.current.CommitTime.Sub(data.ServerTime))
		d.piece.xids = append(d.piece.xids, d.current.Xid)
	}
	d.piece.events = append(d.piece.events, d.settings.newEvent(columns, func() []byte { return l.rowJSON(values) }))
	const perColumn = 64 // what a decoded column occupies besides its value
	d.piece.bytes += len(data.WALData) + perColumn*len(values)
	return nil
}

// take returns the events since its last call, and the position after them.
func (d *decoder) take() batch {
	piece := d.piece
	d.piece = batch{}
	piece.end = position{lsn: d.lsn, partialLSN: d.resume.partialLSN, partialRows: d.resume.partialRows}
	if d.current != nil {
		piece.end.partialLSN, piece.end.partialRows = d.current.FinalLSN, d.rows
	}
	return piece
}

func (l *layout) rowJSON(values []*pglogrepl.TupleDataColumn) []byte {
	row := []byte{'{'}
	for i, value := range values {
		if i > 0 {
			row = append(row, ',')
		}
		row = append(appendJSONString(row, []byte(l.names[i])), ':')
		if l.formats[i] == formatJSON && value.Data != nil {
			row = append(row, value.Data...)
		} else {
			row = appendJSONString(row, value.Data)
		}
	}
	return append(row, '}')
}
