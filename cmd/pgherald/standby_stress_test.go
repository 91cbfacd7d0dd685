package main

import (
	"context"
	"flag"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

var stressReads = flag.Int64("reads", 12_000, "the reads of TestNoReadIsStale")

// readStress has writers that each count up in a row of their own, and readers that must see at least what was acknowledged or notified.
type readStress struct {
	t            *testing.T
	ctx          context.Context
	running      sync.WaitGroup
	acknowledged [4]atomic.Int64
	writing      sync.RWMutex // held to write; a failover takes it so that no acknowledged commit is lost with the primary
	direct       atomic.Pointer[localpg.Server]

	reads, onStandby, notified, failures atomic.Int64
}

// persist runs a client that connects again after each failure.
func (s *readStress) persist(dsn func() string, client func(*pgx.Conn) error) {
	s.running.Go(func() {
		for s.ctx.Err() == nil {
			conn, err := pgx.Connect(s.ctx, dsn())
			if err != nil {
				continue
			}
			if err := client(conn); err != nil && s.ctx.Err() == nil {
				s.failures.Add(1)
			}
			_ = conn.Close(context.Background())
		}
	})
}

func (s *readStress) check(conn *pgx.Conn, row int, least int64) error {
	ctx, cancel := context.WithTimeout(s.ctx, pgtest.Patience)
	defer cancel()
	var got int64
	var standby bool
	if err := conn.QueryRow(ctx, "SELECT n, pg_is_in_recovery() FROM counts WHERE id = $1", row).Scan(&got, &standby); err != nil {
		if ctx.Err() != nil && s.ctx.Err() == nil {
			s.t.Error("a read hangs")
		}
		return err
	}
	if got < least {
		s.t.Errorf("a stale read of row %d: %d after %d; on a standby: %v", row, got, least, standby)
	}
	s.reads.Add(1)
	if standby {
		s.onStandby.Add(1)
	}
	return nil
}

// write checks after each commit, and goes on once others have read too.
func (s *readStress) write(conn, reader *pgx.Conn, row int, synchronous bool) error {
	sql := fmt.Sprintf(`WITH u AS (UPDATE counts SET n = n + 1 WHERE id = %d RETURNING n)
		SELECT n, pg_notify('counts', '%[1]d' || n)::text, set_config('synchronous_commit', '%v', true) FROM u`, row, synchronous)
	var n int64
	s.writing.RLock()
	err := conn.QueryRow(s.ctx, sql).Scan(&n, nil, nil)
	s.writing.RUnlock()
	if err != nil {
		return err
	}
	s.acknowledged[row].Store(n)
	for range 8 {
		if err := s.check(reader, row, n); err != nil {
			return err
		}
	}
	return nil
}

func (s *readStress) listen(conn *pgx.Conn) error {
	_, err := conn.Exec(s.ctx, "LISTEN counts")
	for err == nil {
		notification, waitErr := conn.WaitForNotification(s.ctx)
		if waitErr != nil {
			return waitErr
		}
		n, _ := strconv.ParseInt(notification.Payload[1:], 10, 64)
		s.notified.Add(1)
		err = s.check(conn, int(notification.Payload[0]-'0'), n)
	}
	return err
}

// phase lets a share of the reads pass, of which some must be on a standby if one can serve.
func (s *readStress) phase(name string, standbyServes bool) {
	reads, onStandby, failures := s.reads.Load(), s.onStandby.Load(), s.failures.Load()
	for share := *stressReads / 5; s.reads.Load() < reads+share; {
		last := s.reads.Load()
		pgtest.Eventually(s.t, "reads go on: "+name, func() bool { return s.reads.Load() > last })
	}
	if standbyServes {
		pgtest.Eventually(s.t, "a standby serves: "+name, func() bool { return s.onStandby.Load() > onStandby+100 })
	}
	s.t.Logf("%s: %d reads, %d on a standby, %d connections lost", name, s.reads.Load()-reads, s.onStandby.Load()-onStandby, s.failures.Load()-failures)
}

func TestNoReadIsStale(t *testing.T) {
	t.Parallel()
	// Asynchronous commits reach a standby only when the WAL writer wakes.
	options := localpg.Options{Settings: map[string]string{"wal_writer_delay": "5ms", "wal_retrieve_retry_interval": "100ms"}}
	primary := pgtest.Start(t, options)
	pgtest.Exec(t, primary.DSN("postgres"), "CREATE TABLE counts AS SELECT generate_series(0, 3) AS id, 0::bigint AS n")
	options.StandbyOf = primary
	heir := pgtest.Start(t, options)
	options.StandbyOf = heir // so that it follows the promotion
	cascaded := pgtest.Start(t, options)
	p := serveReaders(t, []*localpg.Server{primary, heir, cascaded})

	ctx, stop := context.WithCancel(t.Context())
	s := &readStress{t: t, ctx: ctx}
	s.direct.Store(primary)
	defer s.running.Wait()
	defer stop()
	through := func(database string) func() string { return func() string { return p.DSN(database) } }
	for row := range s.acknowledged {
		route := through("postgres")
		if row%2 == 1 {
			route = func() string { return s.direct.Load().DSN("postgres") }
		}
		s.persist(route, func(conn *pgx.Conn) error {
			reader, err := pgx.Connect(ctx, p.DSN("fresh"))
			if err != nil {
				return err
			}
			defer func() { _ = reader.Close(context.Background()) }()
			for err == nil {
				err = s.write(conn, reader, row, row < 2)
			}
			return err
		})
		s.persist(through("fresh"), func(conn *pgx.Conn) (err error) {
			for err == nil {
				err = s.check(conn, row, s.acknowledged[row].Load())
			}
			return err
		})
	}
	s.persist(through("fresh"), s.listen)
	s.persist(through("stale"), s.listen)

	s.phase("all is well", true)
	resumeHeir, resumeCascaded := pauseReplay(t, heir), pauseReplay(t, cascaded)
	s.phase("replay is paused", false)
	resumeHeir()
	resumeCascaded()
	if failures := s.failures.Load(); failures > 0 {
		t.Errorf("%d connections were lost while every server ran", failures)
	}
	cascaded.Crash()
	s.phase("a standby is killed", true)
	restart(t, cascaded)
	s.phase("it is back", true)

	s.writing.Lock()
	primary.Stop() // which first sends all of its WAL
	pgtest.Exec(t, heir.DSN("postgres"), "SELECT pg_promote()")
	s.direct.Store(heir)
	s.writing.Unlock()
	s.phase("after a failover", true)
	if s.notified.Load() == 0 {
		t.Error("no notification was checked")
	}
	t.Logf("%d reads, of which %d followed a notification", s.reads.Load(), s.notified.Load())
}
