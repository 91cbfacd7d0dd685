package main

import (
	"context"
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

func TestJobsCommands(t *testing.T) {
	server := pgtest.Shared(t)
	dsn := server.DSN(pgtest.Database(t, server))
	run := func(input string, args ...string) (string, error) {
		ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
		defer cancel()
		cmd := cmdtest.Command(ctx, t, append(args, "--upstream", dsn)...)
		cmd.Env = append(cmd.Env, "GORACE=atexit_sleep_ms=0")
		cmd.Stdin = strings.NewReader(input)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	check := func(succeeds bool, pattern string, args ...string) string {
		t.Helper()
		output, err := run(`{"n": 12345678901234567890}`, args...)
		if (err == nil) != succeeds || !regexp.MustCompile(pattern).MatchString(output) {
			t.Fatalf("%q: %v, and no match for %s in:\n%s", args, err, pattern, output)
		}
		return output
	}

	check(false, "run `pgherald migrate`", "jobs", "list")
	check(true, "^Installed", "migrate")
	check(true, "up to date", "migrate")
	check(true, `^\[\]\n$`, "jobs", "list", "--json")

	check(true, `^1\n$`, "jobs", "enqueue", "mail", "welcome", "-", "--key", "a\x1b[2J", "--max-attempts", "1", "--dedupe-key", "d")
	check(true, `"id": 1\n`, "jobs", "enqueue", "mail", "welcome", "--dedupe-key", "d", "--json")
	check(true, `^3\n$`, "jobs", "enqueue", "mail", "later", "--delay", "1h", "--priority=-2")
	check(true, `^4\n$`, "jobs", "enqueue", "other", "later", "--run-at", "2100-01-02T15:04:05Z")
	check(false, "args must be JSON", "jobs", "enqueue", "mail", "welcome", "{")
	check(false, "queue must be 1 to 49", "jobs", "enqueue", "Mail", "welcome")

	pgtest.Exec(t, dsn, `SELECT pgherald.fail(id, attempt, E'no route\nto host') FROM pgherald.claim('mail', 10)`)
	check(true, `^ID .*\n1 +mail +welcome +"a\\x1b\[2J" +failed +1 .* no route\n$`, "jobs", "list", "--status", "failed")
	check(true, `^ID .*\n3 .*\n$`, "jobs", "list", "--before", "4", "--limit", "1")
	check(true, `^ID .*\n4 .*\n$`, "jobs", "list", "--queue", "other", "--kind", "later")
	check(false, "--status must be one of pending,", "jobs", "list", "--status", "dead")
	check(true, `(?s)args +\{"n": 12345678901234567890\}.*error 1.*no route\n +to host`, "jobs", "show", "1")
	var job jobqueue.Record
	if err := json.Unmarshal([]byte(check(true, "12345678901234567890", "jobs", "show", "1", "--json")), &job); err != nil || job.Errors[0].Error != "no route\nto host" {
		t.Fatalf("%+v, %v", job, err)
	}
	check(false, "job 9 does not exist", "jobs", "show", "9")

	check(false, "job 1 is failed, so no job was cancelled", "jobs", "cancel", "3", "1")
	check(true, `\n3 .* cancelled .*\n4 .* cancelled `, "jobs", "cancel", "3", "4")
	check(false, "job 9 does not exist", "jobs", "retry", "9")
	check(true, `\n1 .* pending `, "jobs", "retry", "1")
	check(true, "Queue mail is paused", "jobs", "pause", "mail")
	check(true, `\nmail +true +1 +1 +0 +0 +0 +1 .*\nother +false +0 +0 +0 +0 +0 +1 .*\n\nOldest transaction: `, "jobs", "stats")
	check(true, `"paused": false`, "jobs", "resume", "mail", "--json")
	check(true, `"queue": "mail",\s+"paused": false,\s+"pending": 1,`, "jobs", "stats", "--json")

	check(true, `^5\n$`, "jobs", "enqueue", "flow", "first", "--unique-key", "u")
	check(true, `^5\n$`, "jobs", "enqueue", "flow", "first", "[2]", "--unique-key", "u", "--on-duplicate", "replace")
	check(true, `^7\n$`, "jobs", "enqueue", "flow", "second", "--after", "1,5")
	check(true, `\nflow +2 +5 per 1m0s +-\n$`, "jobs", "limit", "flow", "--max-running", "2", "--rate", "5", "--per", "1m")
	check(true, `"max_running": 2,`, "jobs", "limits", "--json")
	pgtest.Exec(t, dsn, `SELECT pgherald.progress(id, attempt, '50') FROM pgherald.claim('flow', 10, worker => 'w1')`)
	check(true, `(?s)args +\[2\].*worker +w1\nunique key +u\n.*progress +50\n`, "jobs", "show", "5")
	check(false, "job 5 is in_progress, so no job was deleted", "jobs", "delete", "4", "5")
	check(true, `\n5 .* cancelled .*\n7 .* cancelled .*job 5, which it waited for`, "jobs", "cancel", "5", "7")
	check(false, `job 7 waits for one of \[1 5\]`, "jobs", "retry", "7")
	check(true, "Deleted 2", "jobs", "delete", "4", "5")
	check(false, "job 4 does not exist", "jobs", "delete", "4")

	check(true, `^8\n$`, "jobs", "enqueue", "shop", "order", "--tenant", "acme", "--meta", `{"n": 12345678901234567890}`, "--if-failed", "run")
	check(false, "--meta must be a JSON object", "jobs", "enqueue", "shop", "order", "--meta", "[]")
	check(true, `\nshop +3 +- +\(each\)\n$`, "jobs", "limit", "shop", "--each-tenant", "--max-running", "3")
	check(true, `\nshop +- +9 per 1s +acme\n$`, "jobs", "limit", "shop", "--tenant", "acme", "--rate", "9")
	check(false, "--tenant must not be empty", "jobs", "limit", "shop", "--tenant", "")
	check(true, `\nacme +1 +0 +- +- +9 per 1s\n$`, "jobs", "tenants", "shop")
	pgtest.Exec(t, dsn, `SELECT pgherald.save_step(id, attempt, 'charge', '7') FROM pgherald.claim('shop', 1);
		SELECT pgherald.await_signal(8, 1, 'paid')`)
	check(true, `^ID .*\n8 .*\n$`, "jobs", "list", "--status", "suspended", "--tenant", "acme")
	check(true, `(?s)if failed +run\n.*tenant +acme\nmeta +\{"n": 12345678901234567890\}\n.*awaited signal +paid\nstep charge +7\n`, "jobs", "show", "8")
	check(true, "^Sent", "jobs", "signal", "paid", "-")
	check(true, "^Ignored", "jobs", "signal", "paid")
	pgtest.Exec(t, dsn, `SELECT pgherald.claim('shop', 1)`)
	check(true, `(?s)"name": "signal:paid".*12345678901234567890`, "jobs", "show", "8", "--json")

	pgtest.Exec(t, dsn, `DROP SCHEMA pgherald CASCADE; CREATE ROLE "o'hara, \x"`)
	pgtest.Exec(t, dsn, check(true, "^-- Installs", "migrate", "--print-sql", "--grant", `o'hara, \x`))
	pgtest.Exec(t, dsn, `SET ROLE "o'hara, \x"; SELECT pgherald.enqueue('q', 'k'); TABLE pgherald.jobs`)
	check(true, "up to date.*\nGranted access to o'hara", "migrate", "--grant", `o'hara, \x`)
	check(false, `role "nobody" does not exist`, "migrate", "--grant", "nobody")
}
