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
	f.ok(w.Drain(t.Context()))
	for name, c := range cases {
		f.expect("ok ok", `SELECT string_agg(CASE WHEN got LIKE $2 THEN 'ok' ELSE got END, ' ')
			FROM pgherald.jobs, concat_ws(' ', status, replace(errors->0->>'error', 'complete: ', ''), result) got WHERE args = to_jsonb($1::text)`, name, c.want)
	}
	if !strings.Contains(log.String(), "error=é") {
		t.Errorf("the log lacks the handler's error:\n%s", &log)
	}
}
