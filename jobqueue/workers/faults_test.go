//go:build drivers

package workers

import (
	"strings"
	"sync"
	"syscall"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

// pastShortLease holds once the running jobs have needed heartbeats.
const pastShortLease = "SELECT clock_timestamp() > max(started_at) + interval '4 seconds' FROM pgherald.jobs WHERE status = 'in_progress'"

func (s *scene) poolFullOfHandlers() {
	narrow := cmdtest.Serve(s, s.server.DSN(s.database), "--pool-size", "2").DSN(s.database)
	s.Exec(hold)
	s.add("record", `{"name": "a", "wait": true}`)
	s.add("record", `{"name": "a", "wait": true}`)
	s.start("work", narrow, shortLease)
	s.Await("2", waiting)
	s.Await("(completed,1,0)", state, s.add("end", `{"how": "well"}`))
	s.Await("true", pastShortLease)
	s.Exec(letGo)
	s.Await("3", "SELECT count(*) FROM pgherald.jobs WHERE status = 'completed' AND attempt = 1")
	s.Expect("a1 a1", effects)
}

func (s *scene) poolFullOfOthers() {
	narrow := cmdtest.Serve(s, s.server.DSN(s.database), "--pool-size", "2").DSN(s.database)
	s.Exec(hold)
	var others sync.WaitGroup
	defer others.Wait()
	defer s.Exec(letGo)
	crowd := make(chan struct{})
	for range 5 {
		conn := pgtest.Connect(s, narrow)
		others.Go(func() {
			<-crowd
			if _, err := conn.Exec(s.Context(), "SELECT pg_advisory_xact_lock_shared(1)"); err != nil {
				s.Error(err)
			}
		})
	}
	close(crowd)
	s.Await("2", waiting)

	lingering := s.add("linger", "{}")
	s.start("work", narrow, shortLease)
	s.Await(`{"attempt": 1}`, "SELECT progress FROM pgherald.jobs WHERE kind = 'linger'")
	s.Await("true", pastShortLease)
	s.Expect("(in_progress,1,0)", state, lingering)
	s.Await("(completed,1,0)", state, s.add("end", `{"how": "well"}`))
	s.Await("(failed,1,1)", state, s.add("end", `{"how": "give up"}`))
	s.Expect("2", waiting) // the worker's backends went to nobody else
}

func (s *scene) numbers() {
	s.start("work", s.direct, longLease)
	// Go's handler takes `any`, which cannot hold the long ones, and Node has no type for a decimal.
	for number, failsIn := range map[string]string{
		"7":                        "",
		"0.30000000000000004":      "",
		"1.50000000000000000000":   "",
		"10000000000000000":        "",
		"602000000000000000000000": "",
		`"1812345678901234567"`:    "",
		"9007199254740993":         "go",
		"[-1812345678901234567]":   "go",
		"1812345678901234400":      "go",
		"1e400":                    "go",
		"0.123456789012345678":     "go node",
		"1e-400":                   "go node",
	} {
		id := s.add("echo", `{"a\\\"": "\\", "v": `+number+`}`)
		if !strings.Contains(failsIn, s.language) {
			s.Await("(completed,1,0)", state, id)
			s.Expect("true", "SELECT result = args FROM pgherald.jobs WHERE id = $1::text::bigint", id)
			continue
		}
		s.Await("(failed,1,1)", state, id)
		s.Expect("true", `SELECT strpos(errors->0->>'error', left(btrim(args->>'v', '[]'), 20)) > 0
			FROM pgherald.jobs WHERE id = $1::text::bigint`, id)
	}
}

// oddDefaults needs no scheduler. The Node program has set parsers of its own for the whole process.
func (s *scene) oddDefaults() {
	western := s.database + "_western"
	s.Exec("CREATE DATABASE " + western + " ENCODING WIN1252 TEMPLATE template0")
	dsn := s.server.DSN(western)
	s.DB = pgtest.Connect(s, dsn+"&client_encoding=UTF8")
	s.Exec(jobqueue.MigrationSQL())
	for _, setting := range []string{
		"DateStyle = 'SQL, DMY'", "TimeZone = 'Asia/Kolkata'", "IntervalStyle = sql_standard", "extra_float_digits = -15",
		"standard_conforming_strings = off", "bytea_output = escape", "search_path = ''", "client_min_messages = log", "log_statement = 'all'",
	} {
		s.Exec("ALTER DATABASE " + western + " SET " + setting)
	}
	s.exitsWell(s.start("enqueue", dsn).Wait())
	s.Expect("1", "SELECT count(*) "+enqueuedJob)

	s.Exec(`SELECT pgherald.enqueue('q', 'echo', '{"v": "Zoë €"}'), pgherald.enqueue('q', 'describe', key => 'ë', tenant => '€')`)
	s.start("work", dsn, longLease)
	s.Await(`{"v": "Zoë €"}`, "SELECT result FROM pgherald.jobs WHERE kind = 'echo'")
	s.Await("(ë,€,t)", `SELECT (result->>'key', result->>'tenant', abs((result->>'created')::numeric - extract(epoch FROM created_at)) < 1)
		FROM pgherald.jobs WHERE kind = 'describe'`)
	s.Await("true", `SELECT max(query_start) < clock_timestamp() - interval '500 ms' FROM pg_stat_activity
		WHERE datname = current_database() AND application_name = 'pgherald-worker'`)

	s.Await(`["ë", "COMMIT €"]`, result, s.add("signalled", `{"name": "é"}`))
}

func (s *scene) onStandby() {
	s.Exec("ALTER DATABASE " + s.database + " RESET default_transaction_isolation") // a standby would refuse even to read
	s.Await("true", "SELECT min(replay_lsn) >= $1::text::pg_lsn FROM pg_stat_replication", s.Text("SELECT pg_current_wal_lsn()"))
	address := link.New(s.T, s.server.Addr())
	worker := s.start("work", strings.Replace(s.direct, s.server.Addr(), address.Addr, 1), longLease)
	s.Exec(hold)
	id := s.add("record", `{"name": "a", "wait": true}`)
	s.Await("1", waiting)
	address.SwitchTo(s.standby.Addr())
	worker.AwaitLog("read-only transaction") // as it stores the attempt's failure
	address.Redirect(s.server.Addr())
	s.Exec(letGo)
	s.Await("(completed,2,1)", state, id)

	// Only the connection for a handler's transaction is new, and it leads to the standby.
	s.Exec(hold)
	s.add("record", `{"name": "b", "wait": true}`)
	s.Await("1", waiting)
	address.Redirect(s.standby.Addr())
	id = s.add("record", `{"name": "c"}`)
	worker.AwaitLog("read-write mode during recovery")
	address.Redirect(s.server.Addr())
	s.Await("(completed,1,0)", state, id)
}

func (s *scene) silentServer() {
	address := link.New(s.T, s.server.Addr())
	dsn := strings.Replace(s.direct, s.server.Addr(), address.Addr, 1)
	s.Exec(hold)
	s.Exec(`SELECT pgherald.enqueue('q', 'record', '{"name": "a", "wait": true}'), pgherald.enqueue('q', 'linger') FROM generate_series(1, 2)`)
	busy := s.start("work", dsn, longLease)
	s.Await("2", waiting)
	idle := s.start("work", dsn, longLease)
	s.Await("(completed,1,0)", state, s.add("record", `{"name": "b"}`))
	s.Await("(completed,1,0)", state, s.add("end", `{"how": "well"}`))

	address.BlackHole()
	busy.Signal(syscall.SIGTERM)
	s.exitsWell(idle.Stop())
	busy.AwaitLog("4 jobs were still running or unrecorded")
	if busy.Wait() == nil {
		s.Error("a worker that left jobs to their leases exited with 0")
	}
}

func (s *scene) tenantRole() {
	role := s.database + "_tenant"
	s.Exec("CREATE ROLE " + role + "; GRANT ALL ON effects, effects_n_seq TO " + role)
	s.Exec(`CREATE FUNCTION require_tenant() RETURNS trigger LANGUAGE plpgsql AS $$
		BEGIN
			ASSERT current_user LIKE '%tenant', 'the commit runs as ' || current_user;
			RETURN NULL;
		END $$;
		CREATE CONSTRAINT TRIGGER late AFTER INSERT ON effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION require_tenant()`)
	s.start("work", s.proxied, longLease)
	s.Await("(completed,1,0)", state, s.add("record", `{"name": "a", "role": "`+role+`"}`))
	s.Await("(completed,1,0)", state, s.add("own", `{"name": "b", "role": "`+role+`"}`))
	s.Expect("a1 b1", effects)
}
