package main

import (
	"io"
	"net/http"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// millionJobs writes the tables directly, since running the jobs would take minutes.
// 600,000 have finished, 12 of them by failing; 200,000 of the others wait in 1,000 keys.
const millionJobs = `
INSERT INTO pgherald._jobs SELECT i, now(), now(), 0, 10, 'q' || i % 5, CASE i WHEN 77 THEN 'rare' ELSE 'k' || i % 7 END,
	CASE WHEN i > 800000 THEN 'key' || i % 1000 END, jsonb_build_object('order', i) FROM generate_series(1, 1000000) i;
INSERT INTO pgherald._outcomes SELECT id, now(), CASE id % 50000 WHEN 1 THEN 'failed' ELSE 'completed' END::pgherald._outcome, 1, queue
	FROM pgherald._jobs WHERE id <= 600000;
INSERT INTO pgherald._heads SELECT id, now(), 'ready', 0, 0, 10, queue, key FROM pgherald._jobs WHERE id > 600000 AND id <= 801000;
INSERT INTO pgherald._backlog SELECT id, now(), 0, 0, 10, queue, key FROM pgherald._jobs WHERE id > 801000`

func BenchmarkAPageOfAMillionJobs(b *testing.B) {
	dsn := pgtest.Shared(b).DSN("postgres")
	if err := installJobSchema(b.Context(), dsn); err != nil {
		b.Fatal(err)
	}
	pgtest.Exec(b, dsn, millionJobs)
	pgtest.Exec(b, dsn, "VACUUM ANALYZE")
	p := cmdtest.Serve(b, dsn, "--http-listen", anyLoopbackPort, "--http-password", "pw", "--http-admin")
	defer http.DefaultClient.CloseIdleConnections()

	for _, filter := range [][2]string{
		{"", "true"}, {"queue=q1", "queue = 'q1'"}, {"status=failed", "status = 'failed'"}, {"status=pending", "status = 'pending'"},
		{"kind=rare", "kind = 'rare'"}, {"key=absent", "key = 'absent'"},
	} {
		b.Run("api?"+filter[0], func(b *testing.B) {
			for b.Loop() {
				response, err := http.Get("http://ops:pw@" + p.HTTPAddr + "/api/databases/postgres/jobs?" + filter[0])
				if err != nil {
					b.Fatal(err)
				}
				if body, _ := io.ReadAll(response.Body); response.Body.Close() != nil || response.StatusCode != http.StatusOK {
					b.Fatalf("%s", body)
				}
			}
		})
		b.Run("view?"+filter[0], func(b *testing.B) {
			for b.Loop() {
				pgtest.Exec(b, dsn, "SET jit = off; SELECT * FROM pgherald.jobs WHERE "+filter[1]+" ORDER BY id DESC LIMIT 50")
			}
		})
	}
}
