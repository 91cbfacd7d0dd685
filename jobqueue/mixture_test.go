package jobqueue

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

var mixtures = flag.Int("mixtures", 2, "how many seeds the test of mixed calls tries")

// Each of these names jobs that break a rule.
const brokenRulesSQL = `SELECT string_agg(fault, ', ') FROM (
	SELECT 'twins run: ' || array_agg(id)::text FROM pgherald._heads WHERE state >= 'running' AND unique_key IS NOT NULL GROUP BY unique_key HAVING count(*) > 1
	UNION ALL
	SELECT 'runs early: ' || h.id FROM pgherald._heads h JOIN pgherald._options o USING (id), unnest(after) p
	WHERE state = 'running' AND if_failed IS DISTINCT FROM 'run' AND pgherald._status(p) <> 'completed'
	UNION ALL
	SELECT 'over a limit: ' || tenant FROM pgherald._heads WHERE state >= 'running' AND tenant IS NOT NULL GROUP BY tenant HAVING count(*) > 2) broken(fault)`

// Keys, unique keys, waits and tenants each order jobs. However they are mixed and managed, they never come to contradict each other.
func TestNoMixtureOfCallsBreaksAnOrderOrStrandsAJob(t *testing.T) {
	for seed := range *mixtures {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			f := newFixture(t)
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: 2}))
			var ids []int64
			for range 30 {
				f.Exec("SELECT pgherald.configure('keep_completed', '0'), pgherald._prune()")
				ids = []int64{f.add(Spec{})}
				for range 25 {
					ids = f.callAtRandom(random, ids)
					f.Expect("NULL", brokenRulesSQL)
				}
				for left := 0; f.Text(unfinishedSQL) != "0"; left++ {
					if left > 60 {
						f.Fatal("stranded: ", f.Text(`SELECT jsonb_agg((id, key, unique_key, ARRAY(SELECT pgherald.job_blockers(id)))::text) FROM pgherald.jobs WHERE status = 'pending'`))
					}
					// A handler that has lost its job says so, and a dead letter is retried or given up for good.
					f.Exec("SELECT pgherald._end_attempt(id, attempt, 'complete', NULL, NULL) FROM pgherald._heads WHERE state IN ('running', 'revoked')")
					f.Exec("SELECT pgherald.delete_job(id) FROM pgherald._outcomes WHERE status = 'failed' AND id % 2 = 0")
					f.retryUnlessRefused("SELECT pgherald.retry(id) FROM pgherald._outcomes WHERE status = 'failed'")
					f.claim(10, "1 hour")
					f.Expect("NULL", brokenRulesSQL)
				}
			}
		})
	}
}

func (f *fixture) callAtRandom(random *rand.Rand, ids []int64) []int64 {
	id := ids[random.IntN(len(ids))]
	oneOf := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	switch random.IntN(12) {
	case 0, 1, 2, 3:
		job := Spec{Key: oneOf("", "", "a", "b"), UniqueKey: oneOf("", "u", "u", "v"), Tenant: oneOf("", "s", "s", "t"),
			IfFailed: IfFailed(oneOf("", "", "cancel", "run")), Priority: random.IntN(2)}
		if random.IntN(3) == 0 {
			job.After = AllOf(id)
		}
		if added := f.add(job); !slices.Contains(ids, added) {
			ids = append(ids, added)
		}
	case 4, 5:
		f.claim(1+random.IntN(3), "1 hour")
	case 6, 7:
		f.Exec(`SELECT pgherald._end_attempt(id, attempt, $2, '', '0') FROM (
			SELECT * FROM pgherald._heads WHERE state IN ('running', 'revoked') ORDER BY id < $1, id LIMIT 1) held`, id, oneOf("complete", "give_up", "release"))
	case 8:
		f.Exec("SELECT pgherald."+oneOf("cancel", "cancel", "delete_job")+"(id) FROM pgherald._jobs WHERE id = $1", id)
	default:
		f.retryUnlessRefused("SELECT pgherald.retry(id) FROM pgherald._jobs WHERE id = $1", id)
	}
	return ids
}

func (f *fixture) retryUnlessRefused(sql string, args ...any) {
	f.Helper()
	if _, err := f.pool.Exec(f.Context(), sql, args...); sqlState(err) != "55000" {
		f.OK(err)
	}
}
