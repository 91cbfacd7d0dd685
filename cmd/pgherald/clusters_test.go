package main

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
	"google.golang.org/grpc/metadata"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// twin is a Postgres whose database, role, table and channel have the same names as another's.
type twin struct {
	*localpg.Server
	cluster  string
	database string // as clients name it
	password string
}

func startTwin(t *testing.T, cluster, database string) twin {
	server := pgtest.Start(t, localpg.Options{HBA: "local all all trust\nhost all postgres all trust\nhost all all all scram-sha-256\n"})
	w := twin{Server: server, cluster: cluster, database: database, password: "password-of-" + cluster}
	pgtest.Exec(t, w.DSN("postgres"), "CREATE DATABASE app")
	if err := installJobSchema(patiently(t), w.DSN("app")); err != nil {
		t.Fatal(err)
	}
	pgtest.Exec(t, w.DSN("app"), "CREATE ROLE app LOGIN SUPERUSER PASSWORD '"+w.password+"';"+outboxTable)
	return w
}

func (w twin) through(p *cmdtest.Process) string {
	return fmt.Sprintf("postgres://app:%s@%s/%s?sslmode=disable", w.password, p.Addr, w.database)
}

func (w twin) wantServes(t *testing.T, conn *pgx.Conn) {
	t.Helper()
	if port := queryValue[int](t, conn, "SELECT inet_server_port()"); port != w.Port {
		t.Fatalf("a client of %s is on port %d, not %d", w.cluster, port, w.Port)
	}
}

func secondCluster(upstream string) string {
	const database = "[databases.other]\ncluster = 'second'\ndbname = 'app'\n"
	return fmt.Sprintf("[clusters.second]\nupstream = %q\nmax_server_connections = 40\n", upstream) + database
}

func startGatewayOf(t *testing.T, hub *cmdtest.Process, upstream, file string) *cmdtest.Process {
	return cmdtest.Start(t, "gateway", "--upstream", upstream, "--config", file, "--listen", anyLoopbackPort,
		"--hub", hub.GRPCAddr, "--hub-token", "sesame")
}

func wantPayload(t *testing.T, conn *pgx.Conn, payload string) {
	t.Helper()
	if got, err := conn.WaitForNotification(patiently(t)); err != nil || got.Payload != payload {
		t.Fatalf("got %+v and %v, want %q", got, err, payload)
	}
}

// startSleep returns once the query runs.
func startSleep(t *testing.T, w twin, conn *pgx.Conn) <-chan error {
	outcome, direct := inBackground(t, conn, "SELECT pg_sleep(600)"), pgtest.Connect(t, w.DSN("app"))
	pgtest.Eventually(t, "the query runs", func() bool {
		return queryValue[bool](t, direct, "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
	})
	return outcome
}

func TestTwoClustersWithTheSameNamesNeverMix(t *testing.T) {
	t.Parallel()
	const secret = "--events-jwt-secret=a secret of more than thirty-two bytes"
	const relay = "[[relay]]\ncluster = %q\ndatabase = 'app'\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'\n"
	twins := []twin{startTwin(t, "default", "app"), startTwin(t, "second", "other")}
	upstream, tables := twins[0].DSN("postgres"), secondCluster(twins[1].DSN("postgres"))
	hub := cmdtest.Serve(t, upstream, "--config", configFile(t, tables+fmt.Sprintf(relay+relay, "default", "second")),
		"--auth", "scram", "--admin-users", "app", "--grpc-listen", anyLoopbackPort, "--grpc-token", "sesame",
		"--events-listen", anyLoopbackPort, secret, "--http-listen", anyLoopbackPort, "--http-password", "sesame", "--http-admin")
	gateway := startGatewayOf(t, hub, upstream, configFile(t, tables))
	gateway.AwaitLogCount("hub reached", 2)
	processes := []*cmdtest.Process{hub, gateway}
	asOperator := func(r *http.Request) { r.SetBasicAuth("ops", "sesame") }

	t.Run("clients and logins", func(t *testing.T) {
		for _, p := range processes {
			for _, w := range twins {
				w.wantServes(t, pgtest.Connect(t, w.through(p)))
			}
			// Both pools now have a backend, on which a wrong password could get in.
			for i, w := range twins {
				w.password = twins[1-i].password
				wantSQLState(t, selectOnce(patiently(t), w.through(p)), "28P01")
			}
		}
	})

	t.Run("notifications", func(t *testing.T) {
		listeners := map[*pgx.Conn]twin{}
		calls := map[pgheraldv1.Notifications_SubscribeClient]twin{}
		for _, w := range twins {
			for _, p := range processes {
				conn := pgtest.Connect(t, w.through(p))
				mustExec(t, conn, "LISTEN news")
				listeners[conn] = w
			}
			ctx := metadata.AppendToOutgoingContext(patiently(t), "authorization", "Bearer sesame")
			call, err := pgheraldv1.NewNotificationsClient(dialHub(t, hub)).Subscribe(ctx,
				&pgheraldv1.SubscribeRequest{Database: w.database, Channels: []string{"news"}})
			if err == nil {
				_, err = call.Recv()
			}
			if err != nil {
				t.Fatal(err)
			}
			calls[call] = w
		}
		for round := range 20 {
			for _, w := range twins {
				notify := fmt.Sprintf("NOTIFY news, '%s %d'", w.cluster, round)
				if err := runOnce(patiently(t), w.through(processes[round%2]), notify); err != nil {
					t.Fatal(err)
				}
			}
			for conn, w := range listeners {
				wantPayload(t, conn, fmt.Sprint(w.cluster, " ", round))
			}
			for call, w := range calls {
				if got, err := call.Recv(); got.GetNotification().GetText() != fmt.Sprint(w.cluster, " ", round) {
					t.Fatalf("a call for %s got %v and %v in round %d", w.database, got, err, round)
				}
			}
		}
		console := pgtest.Connect(t, strings.Replace(twins[0].through(hub), "/app?", "/pgherald?", 1))
		for _, w := range twins {
			wantRow(t, console, "SHOW CHANNELS", "database=app channel=news listeners=3 notifications=20 cluster="+w.cluster)
			wantRow(t, console, "SHOW GATEWAYS", "database=app notifications=20 cluster="+w.cluster)
		}
	})

	t.Run("browser streams", func(t *testing.T) {
		var streams []*bufio.Scanner
		for _, w := range twins {
			streams = append(streams, openStream(t, hub, secret, w.database))
		}
		for round := range 2 {
			for i, w := range twins {
				payload := fmt.Sprintf("from-%s-%d", w.cluster, round)
				pgtest.Exec(t, w.DSN("app"), "SELECT pgherald.publish('page', '"+payload+"')")
				wantText(t, scanTo(t, streams[i], "from-"), payload)
			}
		}
	})

	t.Run("cancels and signals", func(t *testing.T) {
		for i, w := range twins {
			for j, p := range processes {
				victim := pgtest.Connect(t, w.through(p))
				outcome := startSleep(t, w, victim)
				for _, from := range processes {
					stranger := pgtest.Connect(t, twins[1-i].through(from))
					if queryValue[bool](t, stranger, fmt.Sprintf("SELECT pg_terminate_backend(%d)", victim.PgConn().PID())) {
						t.Fatalf("a client of %s was signalled from the other cluster", w.cluster)
					}
				}
				elsewhere := processes[1-j]
				mustExec(t, pgtest.Connect(t, w.through(elsewhere)), fmt.Sprintf("SELECT pg_cancel_backend(%d)", victim.PgConn().PID()))
				wantSQLState(t, <-outcome, "57014")

				bystander := pgtest.Connect(t, twins[1-i].through(p))
				outcome, untouched := startSleep(t, w, victim), startSleep(t, twins[1-i], bystander)
				sendCancel(t, elsewhere, victim)
				wantSQLState(t, <-outcome, "57014")
				pgtest.Exec(t, twins[1-i].DSN("app"), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
				wantSQLState(t, <-untouched, "57P01")
			}
		}
	})

	t.Run("jobs", func(t *testing.T) {
		for i, w := range twins {
			mustExec(t, pgtest.Connect(t, w.through(hub)), fmt.Sprintf(
				"INSERT INTO outbox (aggregate_id, event_type, payload) SELECT n, '%s', '{}' FROM generate_series(1, %d) n", w.cluster, i+1))
		}
		console := pgtest.Connect(t, strings.Replace(twins[0].through(hub), "/app?", "/pgherald?", 1))
		for i, w := range twins {
			wantRow(t, console, "SHOW QUEUES", fmt.Sprintf("database=app queue=events pending=%d cluster=%s", i+1, w.cluster))
			wantRow(t, console, "SHOW RELAYS", fmt.Sprintf("name=outbox relayed=%d cluster=%s", i+1, w.cluster))
			kinds := queryValue[string](t, pgtest.Connect(t, w.DSN("app")), "SELECT string_agg(DISTINCT kind, ',') FROM pgherald.jobs")
			if kinds != w.cluster {
				t.Errorf("%s has the jobs of %s", w.cluster, kinds)
			}
			_, metrics := httpGet(t, hub, "/metrics", asOperator)
			wantText(t, metrics, fmt.Sprintf(`pgherald_jobs{cluster=%q,database="app",queue="events",state="pending"} %d`, w.cluster, i+1),
				fmt.Sprintf(`pgherald_relay_events_total{cluster=%q,database="app",relay="outbox"} %d`, w.cluster, i+1),
				"\npgherald_draining 0")
		}
		status, body := httpGet(t, hub, "/clusters/second/api/databases/app/queues/events/pause", asOperator,
			func(r *http.Request) { r.Method = http.MethodPost })
		if status != http.StatusOK {
			t.Fatal(status, body)
		}
		wantRow(t, console, "SHOW QUEUES", "queue=events paused=1 cluster=second")
		wantRow(t, console, "SHOW QUEUES", "queue=events paused=0 cluster=default")
	})

	t.Run("consoles", func(t *testing.T) {
		console := pgtest.Connect(t, strings.Replace(twins[0].through(hub), "/app?", "/pgherald?", 1))
		for _, w := range twins {
			w.wantServes(t, pgtest.Connect(t, w.through(hub)))
			for _, view := range []string{"POOLS", "CLIENTS", "SERVERS"} {
				wantRow(t, console, "SHOW "+view, "user=app database="+w.database+" cluster="+w.cluster)
			}
			wantRow(t, console, "SHOW DATABASES", fmt.Sprintf("name=%s database=app port=%d cluster=%s", w.database, w.Port, w.cluster))
			wantRow(t, console, "SHOW USERS", "name=app current_client_connections=1 cluster="+w.cluster)
			wantRow(t, console, "SHOW STATS_TOTALS", "database=app cluster="+w.cluster)
		}
		wantRow(t, console, "SHOW CONFIG", "key=clusters.second.upstream value=postgres://postgres@"+twins[1].Addr()+"/postgres")
	})

	t.Run("the relay command", func(t *testing.T) {
		pgtest.Exec(t, twins[1].DSN("app"), strings.Replace(outboxTable, "outbox", "alone", 1))
		file := configFile(t, tables+strings.Replace(fmt.Sprintf(relay, "second"), "outbox", "alone", 1))
		p := cmdtest.Start(t, "relay", "--upstream", upstream, "--config", file, "--http-listen", anyLoopbackPort)
		wantMetrics(t, p, `pgherald_relay_state{cluster="second",database="app",relay="alone",state="relaying"} 1`)
		if err := p.Stop(); err != nil {
			t.Fatal(err)
		}
		dropped, stderr, _ := cmdtest.Run(t, "relay", "drop", "--upstream", upstream, "--config", file, "--table", "alone")
		wantText(t, dropped+stderr, "dropped")
	})

	t.Run("a gateway that disagrees with its hub", func(t *testing.T) {
		for reason, file := range map[string]string{
			`the hub has no cluster "third"`: strings.ReplaceAll(tables, "second", "third"),
			"another Postgres cluster":       secondCluster(upstream),
		} {
			p := startGatewayOf(t, hub, upstream, configFile(t, file))
			p.AwaitLog(strings.ReplaceAll(reason, `"`, `\"`))
			mustExec(t, pgtest.Connect(t, twins[0].through(p)), "LISTEN news")
		}
	})
}

// openStream returns once the stream follows the channel page.
func openStream(t *testing.T, p *cmdtest.Process, secret, database string) *bufio.Scanner {
	t.Helper()
	token, _, err := cmdtest.Run(t, "channels", "token", secret, "--database", database, "page")
	if err != nil {
		t.Fatal(err)
	}
	address := "http://" + p.EventsAddr + "/events?channel=page&token=" + strings.TrimSpace(token)
	request, _ := http.NewRequestWithContext(patiently(t), http.MethodGet, address, nil)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = response.Body.Close() })
	lines := bufio.NewScanner(response.Body)
	scanTo(t, lines, "id:")
	return lines
}

func scanTo(t *testing.T, lines *bufio.Scanner, part string) string {
	t.Helper()
	for lines.Scan() {
		if strings.Contains(lines.Text(), part) {
			return lines.Text()
		}
	}
	t.Fatalf("the stream ended before %q: %v", part, lines.Err())
	return ""
}

// sendCancel is a cancel request that a load balancer has sent to p.
func sendCancel(t *testing.T, p *cmdtest.Process, victim *pgx.Conn) {
	t.Helper()
	conn, err := net.Dial("tcp", p.Addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	request, _ := (&pgproto3.CancelRequest{ProcessID: victim.PgConn().PID(), SecretKey: victim.PgConn().SecretKey()}).Encode(nil)
	if _, err := conn.Write(request); err != nil {
		t.Fatal(err)
	}
}

// No timeout is short enough to end a wait for the cluster that hangs.
func TestAClusterThatHangsDelaysNoOther(t *testing.T) {
	t.Parallel()
	servers := []*localpg.Server{pgtest.Shared(t), pgtest.Start(t, localpg.Options{})}
	names, databases := []string{"default", "second"}, []string{"postgres", "other"}
	for sick, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			well := 1 - sick
			links := []*link.Link{link.New(t, servers[0].Addr()), link.New(t, servers[1].Addr())}
			file := configFile(t, "query_wait_timeout = 0\nclient_login_timeout = 0\n"+
				strings.Replace(secondCluster(upstreamAt(links[1].Addr)), "'app'", "'postgres'", 1))
			hub := cmdtest.Serve(t, upstreamAt(links[0].Addr), "--config", file,
				"--http-listen", anyLoopbackPort, "--grpc-listen", anyLoopbackPort, "--grpc-token", "sesame")
			gateway := cmdtest.Start(t, "gateway", "--upstream", upstreamAt(links[0].Addr), "--config", file, "--auth", "trust",
				"--listen", anyLoopbackPort, "--hub", hub.GRPCAddr, "--hub-token", "sesame")
			processes := []*cmdtest.Process{hub, gateway}
			for _, p := range processes {
				defer p.Kill() // a drain would wait for those clients
				mustExec(t, pgtest.Connect(t, p.DSN(databases[sick])), "LISTEN hangs")
			}

			links[sick].Hang()
			ctx, giveUp := context.WithCancel(t.Context())
			var waiting sync.WaitGroup
			defer waiting.Wait()
			defer giveUp()
			for i := range 100 {
				waiting.Go(func() { _ = runOnce(ctx, processes[i%2].DSN(databases[sick]), "LISTEN more; SELECT 1") })
			}
			wantWorks := func() {
				for i, p := range processes {
					conn := pgtest.Connect(t, p.DSN(databases[well]))
					mustExec(t, conn, "LISTEN despite_"+name)
					mustExec(t, pgtest.Connect(t, processes[1-i].DSN(databases[well])), "NOTIFY despite_"+name+", 'well'")
					wantPayload(t, conn, "well")
				}
			}
			wantWorks()
			wantMetrics(t, hub, fmt.Sprintf("pgherald_postgres_up{cluster=%q} 0", name))
			wantWorks()
			if status, body := httpGet(t, hub, "/readyz"); status != http.StatusOK {
				t.Errorf("/readyz: %d %s", status, body)
			}
			hub.Signal(syscall.SIGHUP)
			hub.AwaitLog("reloaded")

			links[well].Hang()
			awaitReadiness(t, hub, http.StatusServiceUnavailable, "Postgres does not answer")
			links[sick].Heal()
			awaitReadiness(t, hub, http.StatusOK, "ok")
		})
	}
}

func TestClientsThatWaitForOneClusterLeaveRoomForAnother(t *testing.T) {
	t.Parallel()
	for limit, files := range map[string]int{"max_clients = 8": 1000, "": 80} {
		hung := link.New(t, pgtest.Shared(t).Addr())
		file := configFile(t, limit+"\nclient_login_timeout = 0\n"+secondCluster(upstreamAt(hung.Addr)))
		hung.Hang()
		p := cmdtest.ServeWithFiles(t, files, pgtest.Shared(t).DSN("postgres"), "--config", file)
		ctx, giveUp := context.WithCancel(patiently(t))
		outcomes := make(chan error, 60)
		var waiting sync.WaitGroup
		for range cap(outcomes) {
			waiting.Go(func() { outcomes <- selectOnce(ctx, p.DSN("other")) })
		}
		wantSQLState(t, <-outcomes, "53300")
		for range 8 {
			mustExec(t, pgtest.Connect(t, p.DSN("postgres")), "SELECT now()")
		}
		giveUp()
		waiting.Wait()
		p.Kill() // a drain would wait for those logins
	}
}

func TestAReloadMovesADatabaseButAddsNoCluster(t *testing.T) {
	t.Parallel()
	first, second := twin{Server: pgtest.Shared(t)}, twin{Server: pgtest.Start(t, localpg.Options{})}
	cluster := fmt.Sprintf("[clusters.second]\nupstream = %q\n", second.DSN("postgres"))
	moved := "[databases.postgres]\ncluster = 'second'\n"
	file := configFile(t, cluster)
	p := serveShared(t, "--config", file, "--http-listen", anyLoopbackPort)
	console, before := pgtest.Connect(t, p.DSN("pgherald")), pgtest.Connect(t, p.DSN("postgres"))

	for content, reason := range map[string]string{
		"": "needs a restart",
		cluster + moved + "[clusters.third]\nupstream = 'host=127.0.0.1'": "needs a restart",
		cluster + "auth_file = '" + file + ".missing'\n" + moved:          "[clusters.second]",
	} {
		saveFile(t, file, content)
		_, err := console.Exec(patiently(t), "RELOAD")
		wantText(t, fmt.Sprint(err), reason)
		first.wantServes(t, pgtest.Connect(t, p.DSN("postgres")))
	}

	saveFile(t, file, cluster+"max_server_connections = 17\n"+moved)
	mustExec(t, console, "RELOAD")
	second.wantServes(t, pgtest.Connect(t, p.DSN("postgres")))
	first.wantServes(t, before)
	wantMetrics(t, p, `pgherald_server_connections_limit{cluster="second"} 17`)
}

func TestFaultsInClustersAreNamed(t *testing.T) {
	t.Parallel()
	const cluster = "[clusters.a]\nupstream = 'host=127.0.0.1'\n"
	for content, reason := range map[string]string{
		cluster + "[databases.d]\ncluster = 'A'":        `[databases.d]: there is no cluster "A": add [clusters.A], or name one of these: default, a`,
		"[[relay]]\ncluster = 'b'":                      `[[relay]] number 1: there is no cluster "b"`,
		cluster + "[databases.pgherald]\ncluster = 'a'": "is the admin console",
		cluster + "max_server_connections = 3":          `cluster "a": max_server_connections must be at least 10`,
		"[clusters.a]":                                  "[clusters.a] needs upstream",
		"[clusters.a]\nupstream = 'port=x'":             "[clusters.a]: invalid upstream DSN",
		"[clusters.default]":                            "choose another name",
		"[clusters.'a/b']":                              "a cluster's name has",
	} {
		invoked, err := parse([]string{"serve", "--upstream", "host=127.0.0.1", "--config", configFile(t, content)})
		if err == nil {
			_, err = newServer(invoked, slog.New(slog.DiscardHandler), nil)
		}
		wantText(t, fmt.Sprint(err), reason)
	}
}
