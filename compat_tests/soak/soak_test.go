// Package soak_test runs the binary under mixed load while its Postgres and the link to it keep failing,
// a standby takes over, and the process itself is replaced.
package soak_test

import (
	"bufio"
	"cmp"
	"context"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const (
	listenerCount = 2000
	tenantCount   = 8
	database      = "postgres"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type soak struct {
	t        *testing.T
	postgres *localpg.Server // the primary
	bin      string
	link     *link.Link
	// proxy is the first process, for its addresses, and serving the one that has them now.
	proxy, serving *cmdtest.Process

	started, acknowledged atomic.Int64 // numbers of the sequence that listeners hear
	listening             atomic.Int64

	faults, deliveries, told, tenantChecks, jobs atomic.Int64
}

// TestSoak lasts as long as PGHERALD_SOAK says.
func TestSoak(t *testing.T) {
	length, err := time.ParseDuration(cmp.Or(os.Getenv("PGHERALD_SOAK"), "20s"))
	if err != nil {
		t.Fatal(err)
	}
	s := &soak{t: t, postgres: pgtest.Start(t, localpg.Options{})}
	s.createSchema()
	s.link = link.New(t, s.postgres.Addr())
	s.bin, s.proxy = s.postgres.Bin, s.serve(pgtest.FreeAddr(t), pgtest.FreeAddr(t))
	s.serving = s.proxy
	s.runPgbench(t.Context(), "-i", "-q")
	before := s.settledResources()

	// The publisher outlives the listeners, and the worker the enqueuer.
	services, stopServices := context.WithCancel(t.Context())
	load, stopLoad := context.WithCancel(services)
	var servers, clients sync.WaitGroup
	defer func() { stopLoad(); clients.Wait(); stopServices(); servers.Wait() }()
	servers.Go(func() { s.publish(services) })
	servers.Go(func() { s.workJobs(services) })
	clients.Go(func() { s.enqueueJobs(load) })
	clients.Go(func() {
		repeat(load, time.Second, func() { s.runPgbench(load, "-n", "-c4", "-j4", "-R200", "-T5", "-Mprepared") })
	})
	for id := range tenantCount {
		clients.Go(func() { repeat(load, time.Second, func() { s.beTenant(load, id) }) })
	}
	for id := range listenerCount {
		clients.Go(func() { repeat(load, 2*time.Second, func() { s.listen(load, id) }) })
	}

	s.awaitFullHouse()
	s.until("a job has run", "SELECT EXISTS (TABLE effect)") // a worker outlasts faults only once it has started
	s.injectFaults(length)
	s.awaitFullHouse()
	stopLoad()
	clients.Wait()
	transactions := s.checkTables()
	stopServices()
	servers.Wait()

	if s.told.Load() == 0 || s.tenantChecks.Load() == 0 || s.jobs.Load() == 0 || transactions == 0 {
		t.Error("a part of the load never ran")
	}
	after := s.awaitResources(before)
	t.Logf("%d faults, %d deliveries, %d losses told, %d tenant checks, %d jobs, %d pgbench transactions",
		s.faults.Load(), s.deliveries.Load(), s.told.Load(), s.tenantChecks.Load(), s.jobs.Load(), transactions)
	t.Logf("before: %+v; after: %+v", before, after)
}

func (s *soak) serve(addr, httpAddr string) *cmdtest.Process {
	return cmdtest.Serve(s.t, "postgres://postgres@"+s.link.Addr+"/postgres?sslmode=disable", "--listen", addr, "--http-listen", httpAddr,
		"--pool-size", "8", "--server-idle-timeout", "2s", "--so-reuseport", "--drain-timeout", "2s")
}

func (s *soak) replaceProcess() {
	old := s.serving
	s.serving = s.serve(old.Addr, old.HTTPAddr)
	if err := old.Stop(); err != nil {
		s.t.Errorf("the old process: %v", err)
	}
}

// failOver stops the primary cleanly, so that the standby has every commit that was acknowledged.
func (s *soak) failOver() {
	standby := pgtest.Start(s.t, localpg.Options{StandbyOf: s.postgres})
	s.until("the standby streams", "SELECT EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming')")
	s.postgres.Stop()
	pgtest.Exec(s.t, standby.DSN(database), "SELECT pg_promote()")
	s.link.SwitchTo(standby.Addr())
	if err := s.postgres.Close(); err != nil {
		s.t.Error(err)
	}
	s.postgres = standby
}

// repeat calls work until ctx ends, after a random pause each time.
func repeat(ctx context.Context, longestPause time.Duration, work func()) {
	for pause(ctx, rand.N(longestPause)) {
		work()
	}
}

func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// awaitFullHouse waits for most listeners: some are always between two visits.
func (s *soak) awaitFullHouse() {
	pgtest.Eventually(s.t, "the listeners are in", func() bool { return s.listening.Load() >= listenerCount*8/10 || s.t.Failed() })
}

// until asks Postgres directly until the answer is true.
func (s *soak) until(what, sql string, args ...any) {
	conn := pgtest.Connect(s.t, s.postgres.DSN(database))
	defer func() { _ = conn.Close(context.Background()) }()
	pgtest.Eventually(s.t, what, func() (holds bool) {
		return conn.QueryRow(s.t.Context(), sql, args...).Scan(&holds) == nil && holds
	})
}

func (s *soak) injectFaults(length time.Duration) {
	ctx := s.t.Context()
	restart := func() {
		if err := s.postgres.Restart(ctx); err != nil {
			s.t.Fatal(err)
		}
	}
	stall := func(spoil func(), length time.Duration) func() {
		return func() { spoil(); pause(ctx, length); s.link.Heal() }
	}
	faults := []func(){
		func() {
			pgtest.Exec(s.t, s.postgres.DSN(database), `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
				WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND random() < 0.5`)
		},
		stall(func() { s.link.DelayReplies(time.Minute) }, 1500*time.Millisecond),
		restart,
		s.replaceProcess,
		s.failOver,
		stall(s.link.BlackHole, time.Second),
		func() { s.postgres.Crash(); restart() },
		stall(func() { s.link.DelayRequests(time.Minute) }, 1500*time.Millisecond),
		stall(s.link.BlackHole, 16*time.Second), // long enough for the health check to find it
	}
	if length < time.Minute {
		faults = faults[:len(faults)-1]
	}
	for end := time.Now().Add(length); (time.Now().Before(end) || int(s.faults.Load()) < len(faults)) && !s.t.Failed(); {
		faults[int(s.faults.Add(1)-1)%len(faults)]()
		pause(ctx, min(length/16, 10*time.Second))
	}
}

type resources struct{ Goroutines, Descriptors, HeapKiB int }

func (s *soak) resources() resources {
	client := http.Client{Timeout: pgtest.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + s.proxy.HTTPAddr + "/metrics")
	if err != nil {
		s.t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	values := map[string]int{}
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		name, text, _ := strings.Cut(lines.Text(), " ")
		if value, err := strconv.ParseFloat(text, 64); err == nil {
			values[name] = int(value)
		}
	}
	r := resources{values["go_goroutines"], values["process_open_fds"], values["go_memstats_heap_inuse_bytes"] >> 10}
	if r.Goroutines == 0 || r.Descriptors == 0 || r.HeapKiB == 0 {
		s.t.Fatalf("a metric is missing: %+v", r)
	}
	return r
}

// settledResources waits until the warm-up's backend has gone.
func (s *soak) settledResources() resources {
	s.until("the pool is empty", "SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'")
	return s.resources()
}

// awaitResources allows for the service connections that open on demand, and for garbage.
// The scrapes make enough of that to keep the collector running.
func (s *soak) awaitResources(before resources) resources {
	for deadline := time.Now().Add(pgtest.Patience); ; pause(s.t.Context(), 10*time.Millisecond) {
		now := s.resources()
		if now.Goroutines <= before.Goroutines+4 && now.Descriptors <= before.Descriptors+2 && now.HeapKiB <= before.HeapKiB+8<<10 {
			return now
		}
		if time.Now().After(deadline) {
			s.t.Error("the proxy did not return to its starting level")
			return now
		}
	}
}
