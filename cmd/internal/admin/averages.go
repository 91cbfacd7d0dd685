package admin

import (
	"context"
	"reflect"
	"sync"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

const samplePeriod = time.Minute

// averages keeps two samples of the counters, so that SHOW STATS always averages over one to two periods.
type averages struct {
	mu           sync.Mutex
	older, newer sample
}

type sample struct {
	at        time.Time
	databases map[string]report.Database
}

// Run samples the counters until ctx ends.
func (c *Console) Run(ctx context.Context) error {
	tick := time.NewTicker(samplePeriod)
	defer tick.Stop()
	for {
		c.averagesOf(nil).add(time.Now(), []report.Database{sumOf(c.proxy().Report().Databases)})
		for _, m := range c.Clusters {
			c.averagesOf(m).add(time.Now(), m.Report().Databases)
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
	}
}

// averagesOf returns those of a cluster's databases, or for nil those of the sum of all.
func (c *Console) averagesOf(m *monitor.Monitor) *averages {
	found, _ := c.averages.LoadOrStore(m, &averages{})
	return found.(*averages)
}

func (a *averages) add(at time.Time, databases []report.Database) {
	next := sample{at, map[string]report.Database{}}
	for _, database := range databases {
		next.databases[database.Name] = database
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.newer.at.IsZero() {
		a.newer = next
	}
	a.older, a.newer = a.newer, next
}

// sumOf adds up every counter, under the name "".
func sumOf(databases []report.Database) (sum report.Database) {
	for _, database := range databases {
		for field, value := range reflect.ValueOf(database).Fields() {
			if total := reflect.ValueOf(&sum).Elem().FieldByIndex(field.Index); value.CanUint() {
				total.SetUint(total.Uint() + value.Uint())
			} else if value.CanInt() {
				total.SetInt(total.Int() + value.Int())
			}
		}
	}
	return sum
}

// row has PgBouncer's units: times in microseconds, counts per second, and times per transaction and per assignment.
func (a *averages) row(at time.Time, now report.Database) []any {
	a.mu.Lock()
	then, seconds := a.older.databases[now.Name], max(1, at.Sub(a.older.at).Seconds())
	a.mu.Unlock()
	rate := func(now, then uint64) int64 { return int64(float64(now-min(now, then)) / seconds) }
	mean := func(spent time.Duration, count uint64) int64 {
		return max(0, spent.Microseconds()) / max(1, int64(count))
	}
	return []any{
		now.Name, now.Assignments, now.Transactions, now.Queries, now.Received, now.Sent, now.TransactionTime.Microseconds(), now.WaitTime.Microseconds(),
		rate(now.Assignments, then.Assignments), rate(now.Transactions, then.Transactions), rate(now.Queries, then.Queries),
		rate(now.Received, then.Received), rate(now.Sent, then.Sent),
		mean(now.TransactionTime-then.TransactionTime, now.Transactions-then.Transactions), mean(now.WaitTime-then.WaitTime, now.Assignments-then.Assignments),
		now.Answered, now.SettingsApplied, now.ReadBacks,
	}
}

func stats(_ context.Context, s *session, m *monitor.Monitor) (rows [][]any, _ error) {
	for _, database := range m.Report().Databases {
		rows = append(rows, s.console.averagesOf(m).row(time.Now(), database))
	}
	return rows, nil
}
