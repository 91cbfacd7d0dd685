//go:build drivers

package workers

import (
	"context"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
	"github.com/pgherald/pgherald/jobqueue"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var scenarios = map[string]func(*scene){
	"order by key":        (*scene).orderByKey,
	"retry":               (*scene).retry,
	"killed worker":       (*scene).killedWorker,
	"killed connection":   (*scene).killedConnection,
	"shutdown in mid-job": (*scene).shutdown,
	"resuming a channel":  (*scene).resume,
	"cursors":             (*scene).cursors,
	"enqueue":             (*scene).enqueue,
	"odd jobs":            (*scene).oddJobs,

	"pool full of handlers": (*scene).poolFullOfHandlers,
	"pool full of others":   (*scene).poolFullOfOthers,
	"numbers":               (*scene).numbers,
	"odd defaults":          (*scene).oddDefaults,
	"standby":               (*scene).onStandby,
	"silent server":         (*scene).silentServer,
	"tenant's role":         (*scene).tenantRole,

	"fields of a job":             (*scene).fieldsOfAJob,
	"workflow":                    (*scene).workflow,
	"own transaction":             (*scene).ownTransaction,
	"step inside a transaction":   (*scene).stepInsideTransaction,
	"transactional handler waits": (*scene).waitInTransactionalHandler,
	"wait in an open transaction": (*scene).waitInOpenTransaction,
	"test helpers":                (*scene).testHelpers,
}

func TestWorkersInEveryLanguage(t *testing.T) {
	server := pgtest.Start(t, localpg.Options{})
	standby := pgtest.Start(t, localpg.Options{StandbyOf: server})
	// The scenarios mostly wait, so this many run together whatever the number of processors.
	turns := make(chan struct{}, 12)
	for language, install := range installers {
		t.Run(language, func(t *testing.T) {
			t.Parallel()
			program := install(installation{t, t.TempDir()})
			var all sync.WaitGroup
			for _, name := range slices.Sorted(maps.Keys(scenarios)) {
				turns <- struct{}{}
				all.Go(func() {
					defer func() { <-turns }()
					t.Run(name, func(t *testing.T) {
						s := &scene{Session: sqltest.Session{T: t}, language: language, program: program, server: server, standby: standby}
						s.setUp()
						scenarios[name](s)
					})
				})
			}
			all.Wait()
		})
	}
}

// scene is a database of its own, with serve as its proxy and its scheduler.
type scene struct {
	sqltest.Session
	language                  string
	program                   []string
	server, standby           *localpg.Server
	database, direct, proxied string
	conn                      *pgx.Conn
}

func (s *scene) setUp() {
	s.database = pgtest.Database(s, s.server)
	s.direct = s.server.DSN(s.database)
	s.conn = pgtest.Connect(s, s.direct)
	s.DB = s.conn
	_, _, err := jobqueue.Migrate(s.Context(), s.conn)
	s.OK(err)
	s.Exec("CREATE TABLE effects (n serial, name text NOT NULL, attempt int); SELECT pgherald.configure('retry_base', '20 ms')")
	s.Exec("ALTER DATABASE " + s.database + " SET default_transaction_isolation = serializable")
	s.proxied = cmdtest.Serve(s, s.direct, "--pool-size", "6").DSN(s.database)
	s.direct += "&application_name=scenario"
}

// The leases, in milliseconds. With the long one no scenario can pass by a takeover.
const shortLease, longLease = "1500", "3600000"

func (s *scene) start(args ...string) *cmdtest.Process {
	return cmdtest.LaunchCommand(s, exec.CommandContext(context.Background(), s.program[0], slices.Concat(s.program[1:], args)...))
}

func (s *scene) exitsWell(err error) {
	s.Helper()
	if err != nil {
		s.Fatalf("the program ended with %v", err)
	}
}

func (s *scene) add(kind, args string) (id string) {
	return s.Text("SELECT pgherald.enqueue('q', $1, $2, max_attempts => 3)", kind, args)
}

const (
	// state is a job's status, its attempt and how many of its attempts have failed.
	state   = "SELECT (status, attempt, jsonb_array_length(errors)) FROM pgherald.jobs WHERE id = $1::text::bigint"
	effects = "SELECT string_agg(name || attempt, ' ' ORDER BY n) FROM effects"
	// A job with "wait" stops in its transaction while the scene holds the lock.
	hold, letGo = "SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"
	waiting     = `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
		WHERE datname = current_database() AND (locktype, classid, objid) = ('advisory', 0, 1) AND NOT granted`
	killConnections = `SELECT count(pg_terminate_backend(pid, 10000)) > 0 FROM pg_stat_activity
		WHERE datname = current_database() AND application_name LIKE 'scenario%'`
)

func (s *scene) orderByKey() {
	s.Exec(hold)
	s.Exec(`SELECT pgherald.enqueue('q', 'record', jsonb_build_object('name', n::text, 'wait', n < 12, 'failures', (n % 7 = 0)::int), key => (n % 12)::text)
		FROM generate_series(0, 71) n`)
	s.start("work", s.direct, longLease)
	s.Await("4", waiting)
	s.Expect("4", "SELECT count(*) FROM pgherald.jobs WHERE status = 'in_progress' AND worker <> ''")
	s.Exec(letGo)
	s.start("work", s.proxied, longLease)
	s.Await("72", "SELECT count(*) FROM pgherald.jobs WHERE status = 'completed' AND result->>'name' = args->>'name'")
	s.Expect("(72,0)", `SELECT (count(*), count(*) FILTER (WHERE step <> 12)) FROM (
		SELECT name::int - lag(name::int) OVER (PARTITION BY name::int % 12 ORDER BY n) AS step FROM effects) steps`)
}

func (s *scene) retry() {
	s.start("work", s.proxied, longLease)
	for _, job := range []struct{ kind, args, state, error string }{
		{"record", `{"name": "a", "failures": 2}`, "(completed,3,2)", "broken"},
		{"record", `{"name": "b", "failures": 3}`, "(failed,3,3)", "it's"},
		{"record", `{"name": null}`, "(failed,3,3)", "not-null"},
		{"end", `{"how": "give up"}`, "(failed,1,1)", "no use"},
		{"end", `{"how": "release"}`, "(completed,2,0)", ""},
		{"end", `{"how": "bad result"}`, "(failed,1,1)", "result cannot be stored"},
		{"record", `{"name": "c", "how": "bad result"}`, "(failed,1,1)", "result cannot be stored"},
		{"unknown", `{}`, "(failed,3,3)", "no handler"},
	} {
		id := s.add(job.kind, job.args)
		s.Await(job.state, state, id)
		s.Expect("true", "SELECT strpos(coalesce(errors->0->>'error', ''), $2) > 0 FROM pgherald.jobs WHERE id = $1::text::bigint", id, job.error)
	}
	s.Expect("a3", effects)
	s.Exec(`SELECT pgherald.enqueue('q', 'end', '{"how": "well"}', key => 'é')`)
	s.Await(`"é"`, "SELECT result FROM pgherald.jobs WHERE key = 'é'")
}

func (s *scene) killedWorker() {
	s.Exec(hold)
	id := s.add("record", `{"name": "a", "wait": true}`)
	worker := s.start("work", s.proxied, shortLease)
	s.Await("true", "SELECT clock_timestamp() > started_at + interval '2 seconds' FROM pgherald.jobs")
	s.Expect("(in_progress,1,0)", state, id) // heartbeats have outlasted the lease
	worker.Kill()
	s.Exec(letGo)
	worker = s.start("work", s.proxied, shortLease)
	s.Await("(completed,2,1)", state, id)
	s.Expect("a2", effects)

	// A heartbeat also finds that a job has been cancelled.
	id = s.add("linger", "{}")
	s.Await(`{"attempt": 1}`, "SELECT progress FROM pgherald.jobs WHERE kind = 'linger'")
	s.Exec("SELECT pgherald.cancel($1::text::bigint)", id)
	worker.AwaitLog("interrupted " + id)
}

// oddJobs needs no scheduler, and has a database in LATIN1.
func (s *scene) oddJobs() {
	latin := s.database + "_latin"
	s.Exec("CREATE DATABASE " + latin + " ENCODING LATIN1 TEMPLATE template0")
	dsn := s.server.DSN(latin) + "&client_encoding=UTF8"
	s.DB = pgtest.Connect(s, dsn)
	s.Exec(jobqueue.MigrationSQL())
	huge := s.add("end", `{"how": "well", "n": 1e5000}`) // more digits than Python reads
	euro := s.add("end", `{"how": "give up"}`)
	s.start("work", dsn, longLease)
	s.Await("true", `SELECT errors->0->>'error' LIKE '%no use \\u20ac%' FROM pgherald.jobs WHERE id = $1::text::bigint`, euro)
	s.Await("true", "SELECT finished_at IS NOT NULL AND attempt = 1 FROM pgherald.jobs WHERE id = $1::text::bigint", huge)

	// A cancelled job's key is free once its handler has returned, long before its lease ends.
	s.Exec("CREATE TABLE effects (name text, attempt int);" + hold)
	s.Exec(`SELECT pgherald.enqueue('q', 'record', '{"name": "a", "wait": true}', key => 'a'), pgherald.enqueue('q', 'end', '{"how": "well"}', key => 'a')`)
	s.Await("1", waiting)
	s.Exec("SELECT pgherald.cancel(id) FROM pgherald.jobs WHERE kind = 'record';" + letGo)
	s.Await("completed", "SELECT status FROM pgherald.jobs WHERE key = 'a' AND kind = 'end'")
}

func (s *scene) killedConnection() {
	s.start("work", s.direct, longLease)
	s.Exec(hold)
	id := s.add("record", `{"name": "a", "wait": true}`)
	s.Await("1", waiting)
	s.Expect("true", killConnections)
	s.Exec(letGo)
	s.Await("completed", "SELECT status FROM pgherald.jobs")
	s.Expect("true", "SELECT attempt > 1 AND attempt = (SELECT attempt FROM effects) FROM pgherald.jobs WHERE id = $1::text::bigint", id)

	// Nobody hears this job's ring.
	s.Exec("BEGIN")
	id = s.add("end", `{"how": "well"}`)
	s.Expect("true", killConnections)
	s.Exec("COMMIT")
	s.Await("(completed,1,0)", state, id)
}

func (s *scene) shutdown() {
	worker := s.start("work", s.proxied, longLease)
	s.Exec(hold)
	finishing, lingering := s.add("record", `{"name": "a", "wait": true}`), s.add("linger", "{}")
	s.Await("1", waiting)
	s.Await(`{"attempt": 1}`, "SELECT progress FROM pgherald.jobs WHERE kind = 'linger'")
	worker.Signal(syscall.SIGTERM)
	s.Exec(letGo)
	s.exitsWell(worker.Wait())
	s.Expect("(completed,1,0)", state, finishing)
	s.Expect("(pending,1,0)", state, lingering)
	s.Expect("a1", effects)
}

var messageLine = regexp.MustCompile(`(?m)^message .*`)

func (s *scene) resume() {
	publish := func(payloads string) {
		s.Exec(`SELECT pgherald.publish('A "b', p) FROM unnest(ARRAY[` + payloads + `]) p`)
	}
	publish("'one', 'two'")
	s.Await("2", `SELECT pgherald.last_position('A "b')`)
	tails := []*cmdtest.Process{s.start("tail", s.direct, "1"), s.start("tail", s.proxied, "1")}
	allHave := func(line string) {
		for _, tail := range tails {
			tail.AwaitLog(line)
		}
	}
	allHave("message 2 ")
	s.Exec(`NOTIFY "A ""b", 'no position'; NOTIFY "A ""b", '2 seen'; NOTIFY "A ""b", '3 items left'; NOTIFY "A ""b", '99'`)
	publish("repeat('x', 1048576), '', '4 x'")
	allHave("message 5 ")
	tails[0].Signal(syscall.SIGSTOP)
	s.Expect("true", killConnections)
	s.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgherald listener'")
	publish("'missed'")
	s.Await("6", `SELECT pgherald.last_position('A "b')`)
	tails[0].Signal(syscall.SIGCONT)
	allHave("message 6 ")
	for _, tail := range tails {
		s.exitsWell(tail.Stop())
		want := "message 2 two 3|message 3 xxxxxxxxxx 1048576|message 4  0|message 5 4 x 3|message 6 missed 6"
		if got := strings.Join(messageLine.FindAllString(tail.Log(), -1), "|"); got != want {
			s.Errorf("got  %s\nwant %s", got, want)
		}
	}

	s.Exec("BEGIN; SELECT pgherald.configure('keep_published', '0'); SELECT pgherald._prune(); SELECT pgherald.configure('keep_published', NULL); COMMIT")
	publish("'kept'")
	for after, want := range map[string]string{"5": "pruned", "9": "ahead", "oldest": "message 7 kept"} {
		s.start("tail", s.proxied, after).AwaitLog(want)
	}
}

func (s *scene) cursors() {
	publish := func(position, payload string) (cursor string) {
		s.Exec(`SELECT pgherald.publish('A "b', $1)`, payload)
		s.Await(position, `SELECT pgherald.last_position('A "b')`)
		return s.Text(`SELECT pgherald.cursor(ARRAY['A "b'])`)
	}
	first := publish("1", "kept")
	tail := s.start("tail", s.proxied, "latest")
	tail.AwaitLog("cursor " + first)
	second := publish("2", "undone")
	tail.AwaitLog("cursor " + second + "\nmessage 2 undone")

	// As a restore does, under a subscriber that stays connected. The channel passes its position at once.
	s.Exec(`SELECT pg_advisory_xact_lock(1885825124, 6); UPDATE pgherald._epochs SET epoch = epoch;
		DELETE FROM pgherald._published WHERE pos = 2; UPDATE pgherald._channels SET last_pos = 1;
		SELECT pgherald.publish('A "b', p) FROM unnest('{new,newer}'::text[]) p`)
	tail.AwaitLog("ahead")
	s.start("tail", s.direct, second).AwaitLog("ahead")
	s.start("tail", s.direct, first).AwaitLog("message 2 new")
}

// enqueuedJob is what the command enqueue leaves.
const enqueuedJob = `FROM pgherald.jobs WHERE (args, key, priority, max_attempts, run_at, unique_key, tenant, meta)
	= ('["COMMIT", "Zoë", 4611686018427387905]', 'é''', -1, 3, '2100-01-02T03:04:05Z', 'u', '€', '{"by": "middleware"}')`

func (s *scene) enqueue() {
	s.Exec("LISTEN b")
	program := s.start("enqueue", s.proxied)
	s.exitsWell(program.Wait())
	program.AwaitLog("enqueued " + s.Text("SELECT id "+enqueuedJob))
	s.Expect("1", "SELECT count(*) FROM pgherald.jobs")
	s.Await("COMMIT é", "SELECT string_agg(payload, ' ') FROM pgherald.history('a')")
	ctx, cancel := context.WithTimeout(s.Context(), pgtest.Patience)
	defer cancel()
	if n, err := s.conn.WaitForNotification(ctx); err != nil || n.Payload != "COMMIT" {
		s.Errorf("got %+v and %v", n, err)
	}

	bare := s.start("work", s.server.DSN("postgres"), longLease)
	bare.AwaitLog("pgherald migrate")
	if bare.Wait() == nil {
		s.Error("a worker without the schema exited with 0")
	}
}
