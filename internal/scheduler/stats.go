package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// Stats describes the queues of one database.
type Stats struct {
	Database string
	Leader   bool // this process runs the database's scheduler
	// ReportedElsewhere means that another process exports these figures, so that their sum stays
	// right. That is the leader or, if a worker leads, the supervisor with the lowest process id.
	ReportedElsewhere bool
	// OldestTransaction matters because vacuum cannot remove the rows that died since it began.
	OldestTransaction time.Duration
	Queues            []QueueStats
	Channels          *ChannelStats // may be nil, see ReadChannelStats
}

// QueueStats counts a queue's jobs.
type QueueStats struct {
	Queue       string
	Paused      bool
	Pending     int64
	Ready       int64 // the pending jobs that wait only for a worker
	InProgress  int64
	Failed      int64
	OldestReady time.Duration
	Waiting     int64 // the pending jobs that wait for predecessors, none of which has failed
	Blocked     int64 // those that wait for a failed one
	Suspended   int64 // those that await a signal
}

// OldestTransactionSQL gives the age in seconds of the oldest transaction that holds
// back vacuum in this database. Other roles' sessions count only with pg_read_all_stats.
const OldestTransactionSQL = `SELECT extract(epoch FROM greatest(clock_timestamp() - min(began), '0'))::float8 FROM (
	SELECT xact_start FROM pg_catalog.pg_stat_activity
	WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type <> 'autovacuum worker'
	  AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)
	UNION ALL SELECT prepared FROM pg_catalog.pg_prepared_xacts WHERE database = current_database()) open(began)`

// Stats reports on each database that has the schema, in figures at most a second old,
// which callers must not change. With an error it still returns those that answered.
func (s *Supervisor) Stats(ctx context.Context) ([]Stats, error) {
	return s.stats.get(ctx, time.Second, func(ctx context.Context) (all []Stats, failures error) {
		for _, d := range s.installed() {
			stats, err := s.readStats(ctx, d)
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("queues of database %q: %w", d.name, err))
				continue
			}
			all = append(all, stats)
		}
		return all, failures
	})
}

func (s *Supervisor) installed() (found []*database) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.databases {
		if d.installed {
			found = append(found, d)
		}
	}
	slices.SortFunc(found, func(a, b *database) int { return cmp.Compare(a.name, b.name) })
	return found
}

// readStats connects for itself: counting a long queue must not delay the scheduler.
func (s *Supervisor) readStats(ctx context.Context, d *database) (Stats, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	stats := Stats{Database: d.name, Leader: d.scheduler.Active()}
	conn, err := s.connect(ctx, d.name, nil)
	if err != nil {
		return stats, err
	}
	defer Close(conn)
	err = conn.QueryRow(ctx, `SELECT coalesce((
		SELECT pid <> $1 FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND (classid, objid) IN (`+leaderLock+`, `+reporterLock+`)
		  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
		GROUP BY pid HAVING bool_or((classid, objid) = `+reporterLock+`) ORDER BY count(*) DESC, pid LIMIT 1), false)`,
		d.scheduler.backend.Load()).Scan(&stats.ReportedElsewhere)
	if err != nil {
		return stats, err
	}
	var seconds float64
	if err := conn.QueryRow(ctx, OldestTransactionSQL).Scan(&seconds); err != nil {
		return stats, err
	}
	stats.OldestTransaction = time.Duration(seconds * float64(time.Second))
	if stats.Channels, err = ReadChannelStats(ctx, conn); err != nil {
		return stats, err
	}
	rows, _ := conn.Query(ctx, // rows carries the error
		`SELECT queue, paused, pending, ready, in_progress, failed, oldest_ready, waiting, blocked, suspended
		FROM pgherald.queue_stats(history => false)`)
	stats.Queues, err = pgx.CollectRows(rows, pgx.RowToStructByPos[QueueStats])
	return stats, err
}
