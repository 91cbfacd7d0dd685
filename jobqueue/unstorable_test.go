package jobqueue

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestWhatTheDatabaseCannotHoldStallsNoOtherJob(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	pgtest.Exec(t, server.DSN("postgres"), "DROP DATABASE IF EXISTS latin")
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
	f := fixtureAt(t, server.DSN("latin")+"&client_encoding=UTF8").migrated()
	w := f.worker(WorkerConfig{})
	var log bytes.Buffer
	w.config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	const lost = "failed the handler succeeded, but its result cannot be stored: %"
	cases := map[string]struct {
		result any
		err    error
		want   string
	}{
		"fine":         {"é", nil, `completed "é"`},
		"latin error":  {nil, errors.New("é"), "failed é"},
		"euro error":   {nil, errors.New("5 €"), `failed 5 \\u20ac`},
		"nul error":    {nil, errors.New("a\x00"), `failed a\\ufffd`},
		"euro result":  {"€", nil, lost},
		"nul result":   {"\x00", nil, lost},
		"large result": {make([]int, maxJSON/2-10), nil, lost}, // jsonb adds a space to each
		"not JSON":     {make(chan int), nil, lost},
	}
	handler := func(_ context.Context, job *Job[string]) error {
		job.Result = cases[job.Args].result
		return cases[job.Args].err
	}
	Handle(w, "batched", handler)
	HandleTx(w, "tx", func(ctx context.Context, _ pgx.Tx, job *Job[string]) error { return handler(ctx, job) })
	for name := range cases {
		f.add(Spec{Kind: "batched", Args: name, MaxAttempts: 1})
		f.add(Spec{Kind: "tx", Args: name, MaxAttempts: 1})
	}
	f.OK(w.Drain(t.Context()))
	for name, c := range cases {
		f.Expect("ok ok", `SELECT string_agg(CASE WHEN got LIKE $2 THEN 'ok' ELSE got END, ' ')
			FROM pgherald.jobs, concat_ws(' ', status, replace(errors->0->>'error', 'complete: ', ''), result) got WHERE args = to_jsonb($1::text)`, name, c.want)
	}
	if !strings.Contains(log.String(), "error=é") {
		t.Errorf("the log lacks the handler's error:\n%s", &log)
	}
}

func TestAJobThatTheWorkersEncodingCannotHoldStallsNoOther(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	pgtest.Exec(t, server.DSN("postgres"), "DROP DATABASE IF EXISTS bytes")
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE bytes ENCODING SQL_ASCII TEMPLATE template0")
	for _, c := range []struct {
		*fixture
		client, odd string
	}{{aloneFixture(t), "LATIN1", "chr(8364)"}, {fixtureAt(t, server.DSN("bytes")).migrated(), "UTF8", `convert_from('\xe9', 'SQL_ASCII')`}} {
		c.Exec("SELECT pgherald.configure('retry_base', '1 hour'), pgherald.enqueue('q', odd), pgherald.enqueue('q', 'k', to_jsonb(odd)), pgherald.enqueue('q', 'k', key => odd) FROM (SELECT " + c.odd + ") o(odd)")
		fine, bell := c.add(Spec{}), c.listen()
		worker := pgtest.Connect(t, c.dsn+"&client_encoding="+c.client)
		rows, _ := worker.Query(t.Context(), "SELECT * FROM pgherald.claim('q', 4)")
		claimed, err := pgx.CollectRows(rows, pgx.RowToMap)
		if err != nil || len(claimed) != 1 || claimed[0]["id"] != fine || bell.count() == 0 {
			t.Fatalf("in %s: claimed %v, %v", c.client, claimed, err)
		}
		c.Expect("3", "SELECT count(*) FROM pgherald.jobs WHERE status = 'pending' AND errors->0->>'error' LIKE '%client_encoding cannot hold the job%'")
	}
}
