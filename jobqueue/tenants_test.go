package jobqueue

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	tenantsSQL = "SELECT string_agg(coalesce(tenant, '-'), '' ORDER BY tenant) FROM pgherald.claim_jobs('q', $1, '1 hour')"
	// $1 jobs, spread over $2 tenants.
	enqueueTenantsSQL = `SELECT count(*) FROM pgherald.enqueue_many((
		SELECT jsonb_agg(jsonb_build_object('queue', 'q', 'kind', 'k', 'tenant', $3::text || i % $2)) FROM generate_series(1, $1) i))`
)

func TestTenantsTakeTurnsAtEqualPriority(t *testing.T) {
	for name, key := range map[string]string{"no keys": "NULL", "a key each": "concat(t, i)"} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Exec("SELECT pgherald.enqueue('q', 'k', tenant => t, key => " + key + ") FROM generate_series(1, 500) i, unnest('{a}'::text[]) t")
			f.Exec("SELECT pgherald.enqueue('q', 'k', tenant => t, key => " + key + ") FROM unnest('{b,c}'::text[]) t, generate_series(1, 4) i")
			f.Exec("SELECT pgherald.enqueue('q', 'k') FROM generate_series(1, 4)")
			for range 2 {
				var round []string
				for range 4 {
					round = append(round, f.Text(tenantsSQL, 1))
				}
				if slices.Sort(round); !slices.Equal(round, []string{"-", "a", "b", "c"}) {
					t.Fatalf("a round served %v", round)
				}
			}
			f.Expect("abc-", tenantsSQL, 4)
			f.Expect("aaaaabc-", tenantsSQL, 8)

			late, urgent := f.add(Spec{Tenant: "d", Priority: 1}), f.add(Spec{Tenant: "a", Priority: -1})
			f.Expect("true", "SELECT id = $1 FROM pgherald.claim('q', 1)", urgent)
			f.Exec("SELECT pgherald.cancel($1)", f.add(Spec{Tenant: "d", Priority: -2}))
			f.Expect("492 0", "SELECT count(*) || ' ' || count(*) FILTER (WHERE id = $1) FROM pgherald.claim('q', 492)", late)
			f.claims(late)
		})
	}
}

func TestANewTenantGoesBeforeACrowd(t *testing.T) {
	f := newFixture(t)
	f.Exec(enqueueTenantsSQL, 2000, 1000, "t")
	f.claim(10, "1 hour")
	f.add(Spec{Tenant: "new"})
	f.Expect("new", tenantsSQL, 1)
}

func TestMaxRunningHoldsForEachTenantAndEveryEndMakesRoom(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k', tenant => t, key => CASE WHEN i % 2 = 0 THEN t || i END) FROM unnest('{a,b}'::text[]) t, generate_series(1, 30) i")
	f.Exec("SELECT pgherald.enqueue('q', 'k') FROM generate_series(1, 3)")
	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: 2}))
	f.OK(LimitTenant(t.Context(), f.pool, "q", "b", Limits{MaxRunning: 3}))
	f.Expect("aabbb---", tenantsSQL, 100)
	f.Expect("(a,28,2,max_running,2,,00:00:01)", "SELECT s FROM pgherald.tenant_stats('q', 1) s")
	bell := f.listen()
	const oneOfA = " FROM (SELECT id, attempt FROM pgherald.jobs WHERE status = 'in_progress' AND tenant = 'a' LIMIT 1) running"
	for _, level := range levels {
		for _, end := range []string{"complete(id, attempt)", "give_up(id, attempt, 'e')", "release(id, attempt, '1h')",
			"await_signal(id, attempt, 's')", "cancel(id), pgherald._end_attempt(id, attempt, 'fail', '', NULL)"} {
			f.claims()
			bell.count()
			f.Exec("SELECT pgherald._ring_ready()")
			if bell.count() > 0 {
				t.Fatal("it rang at the limit")
			}
			f.Exec("BEGIN ISOLATION LEVEL " + string(level) + "; SELECT pgherald." + end + oneOfA + "; COMMIT")
			bell.next()
			f.Expect("a", tenantsSQL, 100)
		}
	}
	f.Exec("SELECT pgherald._exchange('q', ARRAY[id], ARRAY[attempt], 0, '1s', false)" + oneOfA)
	f.Expect("a", tenantsSQL, 100)
	f.Expect("a", "SELECT (pgherald._exchange('q', ARRAY[id], ARRAY[attempt], 9, '1h', false)).tenant"+oneOfA)

	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: 4}))
	f.Expect("aa", tenantsSQL, 100)
	f.OK(LimitTenant(t.Context(), f.pool, "q", "b", Limits{}))
	f.Expect("b", tenantsSQL, 100)
}

func TestARateHoldsForEachTenantAndNobodyPolls(t *testing.T) {
	f := newFixture(t)
	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{Rate: 4, Per: 100 * time.Millisecond, MaxRunning: 3}))
	f.Exec(enqueueTenantsSQL, 90, 3, "t")
	for range 2 {
		w := f.worker(WorkerConfig{Queues: map[string]int{"q": 3}})
		Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
		f.background(w.Run)
	}
	f.Await("0", unfinishedSQL)
	f.Expect("0", `SELECT count(*) FROM (
		SELECT started_at - lag(started_at, 4) OVER (PARTITION BY tenant ORDER BY started_at) FROM pgherald.jobs) apart(gap) WHERE gap < '100 ms'`)

	// A tenant that has been idle still remembers its starts.
	f.OK(LimitTenants(t.Context(), f.pool, "slow", Limits{Rate: 3, Per: time.Hour}))
	for _, want := range []string{"2", "1", "0"} {
		f.Exec("SELECT pgherald.enqueue('slow', 'k', tenant => 'a') FROM generate_series(1, 2)")
		f.Expect(want, "SELECT count(*) FROM pgherald.claim('slow', 10)")
		f.Exec("SELECT pgherald._prune()")
	}
}

func TestALockedJobOfATenantIsNeitherLostNorInTheWay(t *testing.T) {
	f := newFixture(t)
	locked, same, later := f.add(Spec{Tenant: "a"}), f.add(Spec{Tenant: "a"}), f.add(Spec{Tenant: "a", Priority: 1})
	tx := f.begin(pgx.ReadCommitted)
	f.execIn(tx, "SELECT pgherald.cancel($1)", locked)
	f.claims(same, later)
	f.OK(tx.Rollback(t.Context()))
	f.claims(locked)
}

func TestTheCostOfAClaimFollowsNeitherTenantsNorAFullOnesBacklog(t *testing.T) {
	f := aloneFixture(t)
	f.Exec("VACUUM ANALYZE") // so that the plans are made for empty tables
	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: 1}))
	f.OK(LimitTenant(t.Context(), f.pool, "q", "open0", Limits{MaxRunning: 100}))
	const claimTen = "SELECT pgherald.complete(id, attempt) FROM pgherald.claim('q', 10)"
	f.Exec(enqueueTenantsSQL, 400, 1, "open")
	f.Exec(claimTen)
	few := f.entriesRead(claimTen)

	f.Exec(enqueueTenantsSQL, 10_000, 1, "large")
	f.Exec(enqueueTenantsSQL, 4000, 2000, "full")
	f.Exec("SELECT pgherald.complete(id, attempt) FROM pgherald.claim_jobs('q', 10000, '1 hour') WHERE tenant = 'open0'")
	for _, statistics := range []string{"VACUUM", "VACUUM ANALYZE"} {
		f.Exec(statistics)
		if many := f.entriesRead(claimTen); many > 2*few {
			t.Errorf("after %s, read %d entries beside 2,001 full tenants, and %d without", statistics, many, few)
		}
	}
}
