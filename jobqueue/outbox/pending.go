package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
)

// backfillBase is added to a backfilled row's number, which puts it before all that the trigger copies.
const backfillBase = -1 << 62

// The table is empty or huge, whatever its statistics say, so the plan must not depend on them.
const indexScansOnly = "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)"

// copyExisting replaces the relay's pending rows with the table's, both as tx's snapshot has them.
func (l *link) copyExisting(ctx context.Context, tx pgx.Tx) (int64, error) {
	l.enter(stateBackfilling)
	columns := l.settings.BackfillOrder
	if len(columns) == 0 && slices.Contains([]string{"smallint", "integer", "bigint"}, l.table.idType) {
		columns = []string{l.settings.IDColumn}
	} else if len(columns) == 0 {
		columns = []string{"tableoid", "ctid"}
		l.log.Warn("the id is no integer, so the backfill follows the order of storage: if rows were ever updated or deleted, that is not the order of insertion; see --backfill-order")
	}
	var order []string
	for _, name := range columns {
		order = append(order, "t."+pgx.Identifier{name}.Sanitize())
	}
	if _, err := tx.Exec(ctx, "DELETE FROM pgherald._relay_pending WHERE relay = $1", l.settings.Name); err != nil {
		return 0, err
	}
	tag, err := tx.Exec(ctx, fmt.Sprintf(`
		INSERT INTO pgherald._relay_pending (relay, seq, payload_output, data)
		SELECT $1, $2::bigint + row_number() OVER (ORDER BY %s),
		       (SELECT typoutput::text FROM pg_attribute JOIN pg_type y ON y.oid = atttypid WHERE attrelid = $3 AND attname = $4),
		       row_to_json(t.*)::text
		FROM %s t`, strings.Join(order, ", "), l.table.name),
		l.settings.Name, int64(backfillBase), l.table.oid, l.settings.PayloadColumn)
	if sqlClass(err) == "42" {
		err = refusal{err} // such as row security, or a column that cannot be sorted
	}
	return tag.RowsAffected(), err
}

// drainPending relays pending rows until a batch is not full.
func (s *sender) drainPending(ctx context.Context) error {
	var reported time.Time
	for {
		b := batch{end: s.checkpoint}
		if err := s.use(ctx, func(ctx context.Context) error { return s.readPending(ctx, &b) }); err != nil {
			return fmt.Errorf("read pending rows: %w", err)
		}
		if len(b.events) == 0 {
			s.status.update(func(st *status) { st.oldest = time.Time{} })
			return nil
		}
		backfill := b.pending[0] < 0
		if backfill {
			s.enter(stateBackfilling)
		} else {
			s.enter(stateRelaying)
		}
		if err := s.deliver(ctx, &b); err != nil {
			return err
		}
		if backfill {
			var done, total int64
			s.status.update(func(st *status) {
				st.BackfillDone = min(b.pending[len(b.pending)-1]-backfillBase, st.BackfillTotal)
				done, total = st.BackfillDone, st.BackfillTotal
			})
			if done == total || time.Since(reported) > 2*time.Second {
				s.log.Info("backfill progress", "done", done, "total", total)
				reported = time.Now()
			}
		}
		if !b.full() {
			return nil
		}
	}
}

// readPending always starts from the lowest number: a row that commits late has a low one.
func (l *link) readPending(ctx context.Context, b *batch) error {
	var statements pgx.Batch
	statements.Queue(indexScansOnly)
	statements.Queue(`
		SELECT seq, (extract(epoch FROM clock_timestamp() - captured_at) * 1e6)::bigint, coalesce(payload_output, ''), data
		FROM (SELECT *, sum(octet_length(data)) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) - octet_length(data) AS bytes_before
		      FROM pgherald._relay_pending WHERE relay = $1 ORDER BY seq LIMIT $2) oldest
		WHERE bytes_before < $3 ORDER BY seq`, l.settings.Name, batchEvents, batchBytes,
	).Query(func(rows pgx.Rows) error {
		var seq, age int64
		var output string
		var data []byte
		_, err := pgx.ForEachRow(rows, []any{&seq, &age, &output, &data}, func() error {
			if len(b.events) == 0 {
				b.oldest = time.Now().Add(-time.Duration(age) * time.Microsecond)
			}
			b.events = append(b.events, l.settings.eventOfCopy(data, formatOfType(strings.TrimSuffix(strings.TrimSuffix(output, "out"), "_"))))
			b.pending = append(b.pending, seq)
			b.bytes += len(data)
			return nil
		})
		return err
	})
	return l.conn.SendBatch(ctx, &statements).Close()
}

// eventOfCopy maps what row_to_json made of a row.
func (s *settings) eventOfCopy(data []byte, payload format) event {
	row := func() []byte { return data }
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return event{row: row, problem: "the row's JSON is nested too deeply to be read"}
	}
	var columns mapped
	columns[3].format = payload
	for i, name := range s.mappedNames() {
		raw, present := fields[name]
		c := &columns[i]
		c.present = present
		var text string
		switch {
		case !present || string(raw) == "null":
		// Decoding would replace bytes that are not UTF-8, which newEvent has to see.
		case raw[0] == '"' && c.format != formatJSON && utf8.Valid(raw) && json.Unmarshal(raw, &text) == nil:
			c.value = append([]byte{}, text...)
		default:
			c.value = raw
		}
	}
	return s.newEvent(columns, row)
}
