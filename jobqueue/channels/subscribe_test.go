package channels_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

const (
	publishSeries = "SELECT pgherald.publish('a', n::text) FROM generate_series($1::int, $2::int) n"
	killListeners = "SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'"
)

func TestSubscribeCrossesGapsLargePayloadsAndReconnects(t *testing.T) {
	f := newFixture(t)
	f.Exec(publishSeries, 1, 3)
	f.sequence()
	s := f.subscribe(f.client(f.dsn), "a", 2)
	s.yields(3, "3")

	large := strings.Repeat("é", 1<<19)
	f.Exec("NOTIFY a, 'no position'; NOTIFY a, '2 seen'; NOTIFY a, '4 items left'; NOTIFY a, '99'; NOTIFY a, '-4 x'; NOTIFY a")
	f.Exec("SELECT pgherald.publish('a', $1) FROM generate_series(4, 9)", large)
	f.Exec("SELECT pgherald.publish('a', ''), pgherald.publish('a', ' 7 ')")
	f.sequence()
	for position := range int64(6) {
		s.yields(4+position, large)
	}
	s.yields(10, "")
	s.yields(11, " 7 ")

	f.Expect("1", killListeners)
	f.Exec(publishSeries, 12, 12)
	f.sequence()
	s.yields(12, "12")

	// More than may wait for a loop that is not running.
	f.Exec(publishSeries, 13, 6000)
	f.sequence()
	for position := int64(13); position <= 6000; position++ {
		s.yields(position, strconv.FormatInt(position, 10))
	}
}

func TestSubscribeSaysWhatItCannotGive(t *testing.T) {
	f := newFixture(t)
	client := f.client(f.dsn)
	f.Exec(publishSeries, 1, 3)
	f.sequence()
	f.prune()
	f.Exec(publishSeries, 4, 4)
	f.sequence()
	for after, want := range map[int64]error{0: channels.ErrPruned, 2: channels.ErrPruned, 5: channels.ErrAhead} {
		if err := f.subscribe(client, "a", after).failure(); !errors.Is(err, want) {
			t.Errorf("after %d: got %v, want %v", after, err, want)
		}
	}
	f.subscribe(client, "a", 3).yields(4, "4")
	f.subscribe(client, "a", channels.Oldest).yields(4, "4")
	for want, s := range map[string]subscription{
		"must be 0 or more": f.subscribe(client, "a", -3),
		"too long":          f.subscribe(client, strings.Repeat("x", 64), 0),
		"3F000":             f.subscribe(f.client(pgtest.Shared(t).DSN("postgres")), "a", 0),
	} {
		if err := s.failure(); !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	var last error
	for _, last = range client.Subscribe(ctx, "a", 3) {
		cancel()
	}
	if !errors.Is(last, context.Canceled) {
		t.Errorf("got %v", last)
	}
}

func TestSubscribeCatchesUpAfterAWarningOfLoss(t *testing.T) {
	f := newFixture(t)
	serve := cmdtest.Serve(t, f.dsn, "--on-loss", "warn")
	f.Exec(publishSeries, 1, 1)
	s := f.subscribe(f.client(serve.DSN(f.database)), "a", 0)
	s.yields(1, "1")
	// A message whose notification nobody gets.
	f.Exec(`UPDATE pgherald._channels SET last_pos = 2; INSERT INTO pgherald._published VALUES (2, now(), 'a', 'unheard');
		SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'pgherald%listen%'`)
	s.yields(2, "unheard")
}

func TestAThousandSubscribersThatKeepUpReadNoHistory(t *testing.T) {
	f := newFixture(t)
	const subscribers, messages = 1000, 20
	serve := cmdtest.Serve(t, f.dsn, "--pool-size", "4")
	f.Await("1", "SELECT count(sequencer) FROM pgherald._epochs")
	config, err := pgxpool.ParseConfig(serve.DSN(f.database))
	f.OK(err)
	var log queryLog
	config.ConnConfig.Tracer = &log
	pool, err := pgxpool.NewWithConfig(f.ctx, config)
	f.OK(err)
	defer pool.Close()
	client := channels.New(pool)
	var all sync.WaitGroup
	for range subscribers {
		all.Go(func() {
			want := int64(1)
			for m, err := range client.Subscribe(f.ctx, "a", channels.Latest) {
				if err != nil || m.Position != want || m.Payload != strconv.FormatInt(want, 10) {
					t.Errorf("got %+v and %v, want %d", m, err, want)
					return
				}
				if want++; want > messages {
					return
				}
			}
		})
	}
	pgtest.Eventually(t, "all have their start", func() bool {
		return log.count("_read_page") == subscribers && pool.Stat().AcquiredConns() == 0
	})
	before := log.count("")
	for n := 1; n <= messages; n++ {
		f.Exec(publishSeries, n, n)
	}
	all.Wait()
	if asked := log.count("") - before; asked != 0 {
		t.Fatalf("%d queries while keeping up", asked)
	}
}
