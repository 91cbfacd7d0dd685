//go:build drivers

package workers

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
	"github.com/pgherald/pgherald/jobqueue"
)

// startPgBouncer returns the address of a pool of one backend, so that every client sees what any has left on it.
func startPgBouncer(s sqltest.Session, postgresPort int) string {
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program = "/usr/sbin/pgbouncer"
	}
	addr := pgtest.FreeAddr(s)
	_, port, err := net.SplitHostPort(addr)
	s.OK(err)
	config := fmt.Sprintf(`[databases]
* = host=127.0.0.1 port=%d user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
`, postgresPort, port)
	if os.Geteuid() == 0 {
		config += "user = nobody\n"
	}
	path := filepath.Join(s.TempDir(), "pgbouncer.ini")
	s.OK(os.WriteFile(path, []byte(config), 0o644))
	cmdtest.LaunchCommand(s, exec.CommandContext(context.Background(), program, path)).AwaitLog("process up")
	return addr
}

func TestAPollingWorkerLeavesNoListenOnPgBouncer(t *testing.T) {
	server := pgtest.Shared(t)
	s := sqltest.Session{T: t}
	dsn := "postgres://postgres@" + startPgBouncer(s, server.Port) + "/" + pgtest.Database(t, server)
	pool, err := pgxpool.New(t.Context(), dsn+"?sslmode=disable&default_query_exec_mode=exec")
	s.OK(err)
	defer pool.Close()
	s.DB = pool
	s.Exec(jobqueue.MigrationSQL())

	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"q": 2}, PollInterval: 20 * time.Millisecond})
	s.OK(err)
	jobqueue.Handle(worker, "k", func(ctx context.Context, job *jobqueue.Job[string]) error {
		return job.Step(ctx, job.Args, &job.Args, func(context.Context) error { return nil })
	})
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() {
		if err := worker.Run(ctx); err != nil {
			t.Error(err)
		}
	})

	// The worker's scheduler delivers messages, and has nothing but its poll to find the second one.
	for _, position := range []string{"1", "2"} {
		s.Exec("SELECT pgherald.publish('a', '')")
		s.Await(position, "SELECT pgherald.last_position('a')")
	}
	id, err := jobqueue.Enqueue(ctx, pool, jobqueue.Spec{Queue: "q", Kind: "k", Args: "é"})
	s.OK(err)
	s.Await("completed", "SELECT status FROM pgherald.jobs WHERE id = $1", id)
	s.Expect("0", "SELECT count(*) FROM pg_listening_channels()")
}
