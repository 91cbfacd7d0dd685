package main

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMoreDatabasesThanConnections(t *testing.T) {
	t.Parallel()
	const databases = 40
	postgres := pgtest.Start(t, localpg.Options{Settings: map[string]string{"max_connections": "30"}})
	direct := pgtest.Connect(t, postgres.DSN("postgres"))
	mustExec(t, direct, "CREATE DATABASE with_jobs")
	if err := installJobSchema(patiently(t), postgres.DSN("with_jobs")); err != nil {
		t.Fatal(err)
	}
	for i := range databases {
		mustExec(t, direct, fmt.Sprintf("CREATE DATABASE d%d STRATEGY file_copy TEMPLATE %s", i, []string{"with_jobs", "template0"}[i%2]))
	}
	queryEach := func(p *cmdtest.Process) {
		var clients sync.WaitGroup
		for i := range databases {
			clients.Go(func() {
				if err := selectOnce(patiently(t), p.DSN(fmt.Sprint("d", i))); err != nil {
					t.Error(err)
				}
			})
		}
		clients.Wait()
	}

	p := cmdtest.Serve(t, postgres.DSN("postgres"))
	wantRow(t, pgtest.Connect(t, p.DSN("pgherald")), "SHOW LISTS", "list=max_servers items=24")
	queryEach(p)
	// Twenty schedulers share eight connections.
	var due sync.WaitGroup
	for i := 0; i < databases; i += 2 {
		conn := pgtest.Connect(t, p.DSN(fmt.Sprint("d", i)))
		mustExec(t, conn, "SELECT pgherald.enqueue('q', 'k', run_at => now() + '1 s')")
		began := time.Now()
		due.Go(func() {
			for ready := false; !ready; time.Sleep(250 * time.Millisecond) {
				if err := conn.QueryRow(t.Context(), "SELECT EXISTS (SELECT FROM pgherald._heads WHERE state = 'ready')").Scan(&ready); err != nil || time.Since(began) > pgtest.Patience {
					t.Errorf("the job of d%d never became ready: %v", i, err)
					return
				}
			}
			t.Logf("d%d: %v late", i, (time.Since(began) - time.Second).Round(100*time.Millisecond))
		})
	}
	due.Wait()
	if log := postgres.Log(); strings.Contains(log, "too many clients") || strings.Contains(log, "remaining connection slots") {
		t.Error("Postgres ran out of connections")
	}
	if started := strings.Count(p.Log(), "job scheduler started"); started != databases/2 {
		t.Errorf("%d starts of a scheduler were logged", started)
	}
	if err := p.Stop(); err != nil {
		t.Fatal(err)
	}

	// With a budget that is too large, Postgres's refusals make room.
	p = cmdtest.Serve(t, postgres.DSN("postgres"), "--max-server-connections", "100", "--no-job-scheduler")
	queryEach(p)
	if !strings.Contains(postgres.Log(), "too many clients") || strings.Contains(p.Log(), "job scheduler") {
		t.Error("Postgres was never full, or a scheduler ran")
	}
}

func TestClientsWaitForDescriptors(t *testing.T) {
	t.Parallel()
	p := cmdtest.ServeWithFiles(t, 40, pgtest.Shared(t).DSN("postgres"))
	var clients sync.WaitGroup
	for range 60 {
		clients.Go(func() {
			if err := runOnce(patiently(t), p.DSN("postgres"), "SELECT pg_sleep(0.1)"); err != nil {
				t.Error(err)
			}
		})
	}
	clients.Wait()
	wantText(t, p.Log(), "new connections wait for a descriptor")
}

func TestAllPortsTogetherLeaveDescriptorsForPostgres(t *testing.T) {
	t.Parallel()
	const files = 90
	for name, address := range map[string]func(*cmdtest.Process) string{
		"streams": func(p *cmdtest.Process) string { return p.EventsAddr },
		"http":    func(p *cmdtest.Process) string { return p.HTTPAddr },
		"grpc":    func(p *cmdtest.Process) string { return p.GRPCAddr },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := cmdtest.ServeWithFiles(t, files, pgtest.Shared(t).DSN("postgres"), "--http-listen", anyLoopbackPort,
				"--grpc-listen", anyLoopbackPort, "--events-listen", anyLoopbackPort, "--events-jwt-secret", strings.Repeat("s", 32))
			var clients []*pgx.Conn
			for range 30 {
				clients = append(clients, pgtest.Connect(t, p.DSN("postgres")))
			}
			var idle []net.Conn
			for range files {
				conn, err := net.Dial("tcp", address(p))
				if err != nil {
					t.Fatal(err)
				}
				idle = append(idle, conn)
			}
			p.AwaitLog("new connections wait for a descriptor")
			for _, client := range clients[:10] {
				mustExec(t, client, "BEGIN; SELECT now()") // each on a new backend
			}
			for _, conn := range idle {
				_ = conn.Close()
			}
			mustExec(t, pgtest.Connect(t, p.DSN("postgres")), "SELECT now()")
			awaitReadiness(t, p, http.StatusOK, "ok")
			if strings.Contains(p.Log(), "too many open files") {
				t.Error("the process ran out of descriptors")
			}
			p.Kill() // a drain would wait for the transactions
		})
	}
}
