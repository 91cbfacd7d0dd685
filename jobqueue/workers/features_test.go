//go:build drivers

package workers

import (
	"regexp"
	"strings"
)

const result = "SELECT result FROM pgherald.jobs WHERE id = $1::text::bigint"

func (s *scene) fieldsOfAJob() {
	worker := s.start("work", s.proxied, longLease)
	well := s.Text(`SELECT pgherald.enqueue('q', 'echo', '{"v": 1}')`)
	badly := s.add("end", `{"how": "give up"}`)
	id := s.Text(`SELECT pgherald.enqueue('q', 'describe', tenant => 'acme', meta => '{"a": "b"}', max_attempts => 5,
		after => ARRAY[$1, $2]::text[]::bigint[], if_failed => 'run')`, well, badly)
	s.Await("(completed,1,0)", state, id)
	s.Expect(`{"left": 4, "meta": {"a": "b"}, "tenant": "acme", "results": [[`+well+`, "completed", {"v": 1}], [`+badly+`, "failed", null]]}`,
		"SELECT result - 'key' - 'created' FROM pgherald.jobs WHERE id = $1::text::bigint", id)
	worker.AwaitLog("outer " + id + " returned")
	around := regexp.MustCompile(`(?m)^\w+ `+id+` \w+$`).FindAllString(worker.Log(), -1)
	if got := strings.ReplaceAll(strings.Join(around, ", "), id+" ", ""); got != "outer began, inner began, inner returned, outer returned" {
		s.Errorf("the middleware logged: %s", got)
	}
	worker.AwaitLog("outer " + badly + " threw")
}

// workflow runs the step a, the step b in a transaction that the first attempt rolls back, a sleep, and then awaits a signal.
func (s *scene) workflow() {
	worker := s.start("work", s.proxied, longLease)
	id := s.add("flow", `{"name": "paid", "timeout": 3600000}`)
	s.Await("(pending,paid,2)", "SELECT (status, awaited_signal, attempts_left) FROM pgherald.jobs")
	s.Expect("true", `SELECT clock_timestamp() >= (value->>'until')::timestamptz
		FROM pgherald.jobs, pgherald.steps(id) WHERE name = 'sleep:nap'`)
	s.Expect("a1 b2", effects)
	worker.Kill()
	worker = s.start("work", s.direct, longLease)
	s.Exec(`SELECT pgherald.signal('paid', '{"sum": 5}')`)
	s.Await(`{"a": 1, "b": 2, "payload": {"sum": 5}, "timed_out": false}`, result, id)
	s.Expect("a1 b2", effects)

	s.Exec("SELECT pgherald.signal('early')")
	s.Await(`{"a": 1, "b": 2, "payload": null, "timed_out": false}`, result, s.add("flow", `{"name": "early", "timeout": 3600000}`))
	s.Await(`{"a": 1, "b": 2, "payload": null, "timed_out": true}`, result, s.add("flow", `{"name": "never", "timeout": 50}`))
	s.exitsWell(worker.Stop())
	s.logsNoLoss(worker.Log())
}

func (s *scene) ownTransaction() {
	worker := s.start("work", s.proxied, shortLease)
	id := s.add("own", `{"name": "a"}`)
	s.Await(`"a"`, result, id)
	id = s.add("own", `{"name": "b", "how": "roll back"}`)
	s.Await("(failed,3,3)", state, id)
	s.Expect("true", "SELECT errors->0->>'error' LIKE '%did not commit%' FROM pgherald.jobs WHERE status = 'failed'")
	s.Expect("a1", effects)
	s.exitsWell(worker.Stop())
	s.logsNoLoss(worker.Log())
}

// A step that was saved would outlive the rollback of its work, and the next attempt would complete without that work.
func (s *scene) stepInsideTransaction() {
	s.start("work", s.proxied, longLease)
	for _, id := range []string{s.add("record", `{"name": "a", "how": "step", "failures": 1}`), s.add("nested", `{"name": "b"}`)} {
		s.Await("true", "SELECT finished_at IS NOT NULL FROM pgherald.jobs WHERE id = $1::text::bigint", id)
		s.Expect("(failed,3,3)", state, id)
	}
	s.Expect("6", "SELECT count(*) FROM pgherald.jobs, jsonb_array_elements(errors) e WHERE e->>'error' LIKE '%step inner cannot run inside%'")
	s.Expect("0", "SELECT count(*) FROM pgherald.jobs, pgherald.steps(id)")
}

// A wait rolls back what the handler has written, and the last attempt writes it again. The default level is SERIALIZABLE.
func (s *scene) waitInTransactionalHandler() {
	s.start("work", s.proxied, longLease)
	id := s.add("record", `{"name": "a", "how": "await"}`)
	s.Await("a", "SELECT coalesce(awaited_signal, '') FROM pgherald.jobs")
	s.Exec("SELECT pgherald.signal('a')")
	s.Await("true", "SELECT finished_at IS NOT NULL FROM pgherald.jobs")
	s.Expect("(completed,2,0)", state, id)
	s.Expect("a2", effects)
}

func (s *scene) waitInOpenTransaction() {
	if s.language == "go" {
		s.Skip("StepTx ends its transaction itself")
	}
	s.start("work", s.proxied, longLease)
	s.add("locked", "{}")
	s.Await("true", "SELECT errors->0->>'error' LIKE '%end the transaction that saved a step%' FROM pgherald.jobs")
}

func (s *scene) logsNoLoss(log string) {
	s.Helper()
	if strings.Contains(log, "discarded") || strings.Contains(log, "had ended") {
		s.Error("the worker logged a loss")
	}
}

// testHelpers runs assertions that are in the program. Go's are in the package jobtest.
func (s *scene) testHelpers() {
	if s.language == "go" {
		s.Skip("see jobtest")
	}
	s.exitsWell(s.start("helpers", s.proxied).Wait())
	s.Expect("completed completed failed", "SELECT string_agg(status, ' ' ORDER BY id) FROM pgherald.jobs")
}
