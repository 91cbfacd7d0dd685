//go:build drivers

package jobqueue

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
)

func TestTheExampleWorker(t *testing.T) {
	built := filepath.Join(t.TempDir(), "worker")
	if output, err := exec.Command("go", "build", "-o", built, "./examples/go").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, route := range []string{"postgres", "proxy"} {
		t.Run(route, func(t *testing.T) {
			f := newFixture(t)
			f.Exec("CREATE TABLE greetings (n serial, name text NOT NULL); SELECT pgherald.configure('retry_base', '20 ms')")
			database := f.Text("SELECT current_database()")
			f.Exec("ALTER DATABASE " + database + " SET default_transaction_isolation = serializable")
			dsn := f.dsn
			if serve := cmdtest.Serve(t, f.dsn, "--pool-size", "2"); route == "proxy" {
				dsn = serve.DSN(database)
			}
			greet := func(name any) int64 {
				return f.add(Spec{Kind: "greet", Key: "a", Args: map[string]any{"name": name}, MaxAttempts: 2})
			}
			waiting := greet("before")
			for range 2 {
				cmdtest.LaunchCommand(t, exec.Command(built, dsn, "q"))
			}
			f.Await("completed", statusSQL, waiting)
			broken := greet(nil)
			greet("it's")
			f.Await("completed", statusSQL, greet("after"))
			f.Expect("(failed,2)", "SELECT (status, jsonb_array_length(errors)) FROM pgherald.jobs WHERE id = $1", broken)
			f.Expect("before it's after", "SELECT string_agg(name, ' ' ORDER BY n) FROM greetings")
		})
	}
}
