package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// PGHERALD_TEST_RELAY_ROWS=1000000 runs it at full size.
func TestRelayOfOneHugeTransactionNeedsLittleMemory(t *testing.T) {
	rows := relayTestSize(t, "PGHERALD_TEST_RELAY_ROWS", 10_000)
	server := pgtest.Start(t, localpg.Options{})
	for _, mode := range []string{"wal", "poll"} {
		t.Run(mode, func(t *testing.T) {
			dsn := server.DSN(pgtest.Database(t, server))
			conn := pgtest.Connect(t, dsn)
			pgtest.Exec(t, dsn, outboxTable)
			p := cmdtest.Start(t, "relay", "--upstream", dsn, "--table", "outbox", "--to", "jobs:events", "--mode", mode, "--http-listen", "127.0.0.1:0")
			p.AwaitLog("relay is relaying")
			if _, err := conn.Exec(t.Context(), `INSERT INTO outbox (aggregate_id, event_type, payload)
				SELECT n % 1000, 'e', jsonb_build_object('n', n, 'text', repeat('x', 300)) FROM generate_series(1, $1::int) n`, rows); err != nil {
				t.Fatal(err)
			}
			for done := 0; done < rows; {
				before := done
				pgtest.Eventually(t, "there are more jobs", func() bool {
					done = relayQuery[int](t, conn, "SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM pgherald._job_ids")
					return done > before
				})
			}
			pgtest.Eventually(t, "the last batch is committed", func() bool {
				return strings.Contains(relayMetrics(t, p), fmt.Sprintf(`relay="outbox"} %g`+"\n", float64(rows)))
			})
			if !relayQuery[bool](t, conn, fmt.Sprintf("SELECT count(*) = %[1]d AND count(DISTINCT (args->'n')::int) = %[1]d FROM pgherald.jobs", rows)) {
				t.Error("the jobs are not the rows")
			}

			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
			if err != nil {
				t.Fatal(err)
			}
			var peakKiB int
			_, line, _ := strings.Cut(string(status), "VmHWM:")
			if _, err := fmt.Sscan(line, &peakKiB); err != nil || peakKiB >= 256<<10 {
				t.Errorf("the peak is %d KiB, %v", peakKiB, err)
			}
			t.Logf("%d rows: peak resident memory %d MiB", rows, peakKiB>>10)
		})
	}
}
