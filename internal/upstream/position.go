package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	identitySQL = `SELECT system_identifier, ` + StartedSQL + `, pg_catalog.current_setting('wal_block_size'),
	pg_catalog.pg_size_bytes(pg_catalog.current_setting('wal_segment_size')) FROM pg_catalog.pg_control_system()`

	// insertedSQL takes the insert position, since the others lack asynchronous commits.
	insertedSQL = `pg_catalog.pg_current_wal_insert_lsn()::pg_catalog.text`
	// timelineSQL is the name of a WAL file, which starts with the timeline.
	timelineSQL = `pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn())`
	// The snapshot is that of the statement's start, so all that it shows as committed is within the position.
	positionSQL = `SELECT ` + insertedSQL + `, ` + timelineSQL + `, pg_catalog.pg_current_snapshot()`

	// A page of the WAL starts with a header, which is longer at the start of a segment.
	pageHeader, segmentHeader = 24, 40
)

// identity tells the servers of one cluster from all others, and says how their WAL is cut.
type identity struct {
	system, started string
	page, segment   uint64
}

// endOfRecord takes the header off an insert position at the start of a page, which a standby reaches only with the next record.
func (i identity) endOfRecord(position uint64) uint64 {
	if offset := position % i.segment; offset <= segmentHeader {
		return position - offset
	}
	if offset := position % i.page; offset <= pageHeader {
		return position - offset
	}
	return position
}

// asker is a connection on which one statement is run again and again.
type asker struct {
	conn     *pgconn.PgConn
	timeout  time.Duration
	identity identity
}

// newAsker takes the connection over, also if it fails.
func newAsker(ctx context.Context, conn *pgconn.PgConn, sql string, timeout time.Duration) (_ *asker, err error) {
	defer func() {
		if err != nil {
			closeService(conn)
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	row, err := soleRow(conn.ExecParams(ctx, identitySQL, nil, nil, nil, nil), 4)
	if err != nil {
		return nil, err
	}
	a := &asker{conn: conn, timeout: timeout, identity: identity{system: string(row[0]), started: string(row[1])}}
	a.identity.page, _ = strconv.ParseUint(string(row[2]), 10, 64)
	a.identity.segment, _ = strconv.ParseUint(string(row[3]), 10, 64)
	if a.identity.page == 0 || a.identity.segment == 0 {
		return nil, errors.New("the server does not say how its WAL is cut")
	}
	_, err = conn.Prepare(ctx, "position", sql, nil)
	return a, err
}

// ask returns the statement's three columns. A deadline on the socket costs less than a context.
func (a *asker) ask() ([][]byte, error) {
	if err := a.conn.Conn().SetDeadline(time.Now().Add(a.timeout)); err != nil {
		return nil, err
	}
	return soleRow(a.conn.ExecPrepared(context.Background(), "position", nil, nil, nil), 3)
}

// closeWith has a question end when ctx does, and returns the call that closes the connection.
func (a *asker) closeWith(ctx context.Context) func() {
	socket := a.conn.Conn()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	return func() {
		stop()
		closeService(a.conn)
	}
}

func soleRow(reader *pgconn.ResultReader, columns int) ([][]byte, error) {
	result := reader.Read()
	if result.Err == nil && (len(result.Rows) != 1 || len(result.Rows[0]) != columns) {
		return nil, errors.New("unexpected answer to a question about the WAL")
	} else if result.Err != nil {
		return nil, result.Err
	}
	return result.Rows[0], nil
}

func parsePosition(text []byte) (uint64, error) {
	slash := slices.Index(text, '/')
	high, highErr := strconv.ParseUint(string(text[:max(slash, 0)]), 16, 32)
	low, lowErr := strconv.ParseUint(string(text[slash+1:]), 16, 32)
	if highErr != nil || lowErr != nil {
		return 0, fmt.Errorf("%q is no position in the WAL", text)
	}
	return high<<32 | low, nil
}

// parseInserted reads the answers to insertedSQL and timelineSQL.
func parseInserted(inserted, file []byte) (position uint64, timeline uint32, err error) {
	number, err := strconv.ParseUint(string(file[:min(8, len(file))]), 16, 32)
	if err != nil {
		return 0, 0, fmt.Errorf("%q is no name of a WAL file", file)
	}
	position, err = parsePosition(inserted)
	return position, uint32(number), err
}

// followPrimary answers the questions for its position.
func (ss *Standbys) followPrimary(ctx context.Context) {
	for ctx.Err() == nil {
		began := time.Now()
		err := ss.askPrimary(ctx)
		ss.update(func() { ss.failure = err })
		if !IsAway(err) {
			pause(ctx, time.Until(began.Add(watchInterval))) // each refusal is a line in the log of Postgres
		}
		pause(ctx, time.Until(began.Add(retryInterval)))
	}
}

func (ss *Standbys) askPrimary(ctx context.Context) error {
	conn, err := ss.server.ConnectService(ctx, "")
	if err != nil {
		return err
	}
	primary, err := newAsker(ctx, conn, positionSQL, checkTimeout)
	if err != nil {
		return err
	}
	defer primary.closeWith(ctx)()
	var snapshot []byte
	var covered uint64 // the position that has all commits of that snapshot
	for {
		asked := time.Now()
		row, err := primary.ask()
		if err != nil {
			return err
		}
		position, timeline, err := parseInserted(row[0], row[1])
		if err != nil {
			return err
		}
		if !ss.server.links.isLatest(primary.identity.started) {
			return ErrMoved
		}
		// What is written while no transaction ends concerns no reader, and may not be sent to a standby for long.
		if !slices.Equal(row[2], snapshot) {
			snapshot, covered = row[2], primary.identity.endOfRecord(position)
		}
		ss.update(func() {
			ss.primary, ss.failure = primary.identity, nil
			ss.record(timeline, sample{asked: asked, position: covered})
		})
		select {
		case <-ss.questions:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// overhear takes a position that Watch has got with its check, so that a standby's lag is known while nobody reads.
func (ss *Standbys) overhear(started string, asked time.Time, inserted, file []byte) {
	position, timeline, err := parseInserted(inserted, file)
	if err != nil {
		return // the server is a standby
	}
	ss.update(func() {
		if started == ss.primary.started {
			ss.record(timeline, sample{asked: asked, position: ss.primary.endOfRecord(position)})
		} else {
			signal(ss.questions) // which shows that its connection is to another server
		}
	})
}

func (ss *Standbys) record(timeline uint32, s sample) {
	if timeline != ss.history.timeline {
		for _, sb := range ss.live {
			sb.overdue = 0
		}
	}
	ss.history.add(timeline, s)
	for _, sb := range ss.live {
		sb.overdue = min(sb.overdue, s.position)
		if sb.replayed < s.position {
			signal(sb.behind)
		}
	}
}
