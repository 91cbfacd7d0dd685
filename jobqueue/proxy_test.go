package jobqueue

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// With one backend for everything, a worker that pinned it would stop itself.
func TestAWorkerThroughTheProxyPinsNoBackend(t *testing.T) {
	for _, clock := range []string{"serve", "the worker standing in"} {
		t.Run("timers by "+clock, func(t *testing.T) {
			f := newFixture(t)
			f.Exec("CREATE TABLE effects (n serial, id bigint, key text); SELECT pgherald.configure('retry_base', '20 ms')")
			database := f.Text("SELECT current_database()")
			upstream := pgtest.Shared(t).DSN("postgres") // so serve has to learn of the database from its client
			if clock != "serve" {
				// A service role without rights to the schema cannot schedule.
				f.Exec("CREATE ROLE " + database + " LOGIN IN ROLE pg_read_all_data")
				upstream += "&user=" + database
			}
			serve := cmdtest.Serve(t, upstream, "--pool-size", "1")
			through := fixtureAt(t, serve.DSN(database))
			w := through.worker(WorkerConfig{DisableScheduler: clock == "serve"})
			HandleTx(w, "k", func(ctx context.Context, tx pgx.Tx, job *Job[any]) error {
				if job.ID%10 == 0 && job.Attempt == 1 {
					return context.Canceled
				}
				_, err := tx.Exec(ctx, "INSERT INTO effects (id, key) VALUES ($1, $2)", job.ID, job.Key)
				return err
			})
			Handle(w, "batched", func(context.Context, *Job[any]) error { return nil })
			stop := through.background(w.Run)
			through.Exec("SELECT pgherald.enqueue('q', CASE i % 4 WHEN 1 THEN 'batched' ELSE 'k' END, key => (i % 5)::text) FROM generate_series(1, 100) i")
			f.Await("0", unfinishedSQL)
			f.Expect("(75,t)", `SELECT (count(*), bool_and(id > previous)) FROM (SELECT id, lag(id) OVER (PARTITION BY key ORDER BY n) previous FROM effects) e`)
			f.Await("completed", statusSQL, through.add(Spec{Kind: "batched", Key: "late", RunAt: time.Now().Add(200 * time.Millisecond)}))
			f.OK(stop())
		})
	}
}
