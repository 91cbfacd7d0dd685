package main

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const outboxTable = "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload jsonb)"

// relayTestSize returns the number in an environment variable, for runs at full size.
func relayTestSize(t *testing.T, variable string, usual int) int {
	t.Helper()
	if os.Getenv(variable) == "" {
		return usual
	}
	n, err := strconv.Atoi(os.Getenv(variable))
	if err != nil {
		t.Fatalf("%s: %v", variable, err)
	}
	return n
}

func relayQuery[T any](t *testing.T, conn *pgx.Conn, sql string) (value T) {
	t.Helper()
	if err := conn.QueryRow(t.Context(), sql).Scan(&value); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	return value
}

func relayMetrics(t *testing.T, p *cmdtest.Process) string {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: pgtest.Patience}
	response, err := client.Get("http://" + p.HTTPAddr + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}

func TestRelayRunsTheFilesSectionsServesMetricsAndIsDropped(t *testing.T) {
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	conn := pgtest.Connect(t, server.DSN(database))
	pgtest.Exec(t, server.DSN(database), outboxTable)
	file := filepath.Join(t.TempDir(), "pgherald.toml")
	err := os.WriteFile(file, []byte(`
upstream = "`+server.DSN("postgres")+`"

[[relay]]
database = "`+database+`"
table = "outbox"
to = "jobs:rest"

[[relay.route]]
handler = "receipt"
types = ["order.*"]
queue = "mail"
priority = 2

[[relay]]
name = "audit"
database = "`+database+`"
table = "outbox"
mode = "poll"
to = "jobs:audit"
`), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	p := cmdtest.Start(t, "relay", "--config", file, "--http-listen", "127.0.0.1:0")
	p.AwaitLogCount("relay is relaying", 2)
	pgtest.Exec(t, server.DSN(database), "INSERT INTO outbox VALUES (1, '7', NULL), (2, '7', 'order.placed'), (3, '8', 'user.left')")
	for _, name := range []string{"outbox", "audit"} {
		labels := `{database="` + database + `",relay="` + name + `"`
		for _, line := range []string{"events_total" + labels + "} 2", "set_aside_rows" + labels + "} 1", "state" + labels + `,state="relaying"} 1`,
			"lag_seconds" + labels + "} 0", "retained_wal_bytes" + labels, "lag_bytes" + labels} {
			pgtest.Eventually(t, "the metrics have "+line, func() bool { return strings.Contains(relayMetrics(t, p), "pgherald_relay_"+line) })
		}
	}
	const want = "audit order.placed 7 0, audit user.left 8 0, mail receipt 7:receipt 2, rest user.left 8 0"
	if got := relayQuery[string](t, conn, "SELECT string_agg(concat_ws(' ', queue, kind, key, priority), ', ' ORDER BY queue, id) FROM pgherald.jobs"); got != want {
		t.Errorf("the jobs are %s", got)
	}
	if err := p.Stop(); err != nil {
		t.Fatal(err)
	}

	for want, args := range map[string][]string{
		"dropped replication slot pgherald_outbox_":             {"--upstream", server.DSN(database), "--table", "outbox"},
		"dropped trigger pgherald_relay_audit on public.outbox": {"--config", file, "--name", "audit"},
	} {
		if stdout, stderr, err := cmdtest.Run(t, append([]string{"relay", "drop"}, args...)...); err != nil || !strings.Contains(stdout, want) {
			t.Errorf("drop %v: %v\n%s%s", args, err, stdout, stderr)
		}
	}
	for want, args := range map[string][]string{
		"no such relay":                {"drop", "--config", file, "--name", "audit"},
		"give --table and --to":        {"--upstream", server.DSN(database)},
		"put the other settings in":    {"--config", file, "--mode", "poll"},
		`has the name "other"`:         {"--config", file, "--name", "other"},
		"table missing does not exist": {"--upstream", server.DSN(database), "--table", "missing", "--to", "jobs:q"},
	} {
		if _, stderr, err := cmdtest.Run(t, append([]string{"relay"}, args...)...); err == nil || !strings.Contains(stderr, want) {
			t.Errorf("relay %v: %v\n%s", args, err, stderr)
		}
	}
}
