package proxy

import (
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/upstream"
)

func newTestCluster(t *testing.T, name string, log *slog.Logger) Cluster {
	t.Helper()
	postgres, err := upstream.New(os.Getenv("DATABASE_URL"))
	if err != nil {
		t.Fatal(err)
	}
	logins, err := auth.New(auth.Config{Upstream: postgres, Log: log, Mode: auth.Trust})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(logins.Close)
	router := fanout.New(fanout.Postgres(postgres.ConnectService), fanout.Options{Log: log})
	return Cluster{Name: name, Upstream: postgres, Auth: logins, Notifications: router}
}

func TestQueriesThatWaitForOneClusterMakeNoOtherShortOfMemory(t *testing.T) {
	log := slog.New(slog.DiscardHandler)
	s, err := New(Options{Clusters: []Cluster{newTestCluster(t, "well", log), newTestCluster(t, "stuck", log)}, Log: log},
		Settings{MaxBuffered: 1 << 20, Pool: PoolSettings{Size: 1}, ClusterOf: map[string]string{"template1": "stuck"}})
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = s.Run(t.Context(), listener) }) // a failure shows in the logins
	dsn := "postgres://postgres@" + listener.Addr().String() + "/"

	pgtest.Connect(t, dsn+"postgres")
	holder, waiter := pgtest.Connect(t, dsn+"template1"), pgtest.Connect(t, dsn+"template1")
	if _, err := holder.Exec(t.Context(), "BEGIN; SELECT now()"); err != nil {
		t.Fatal(err)
	}
	answered := make(chan error, 1)
	go func() {
		_, err := waiter.Exec(t.Context(), "SELECT length('"+strings.Repeat("x", 900_000)+"')")
		answered <- err
	}()
	scarce := func(cluster string) (some bool) {
		for _, c := range s.allClients() {
			some = some || c.cluster.Name == cluster && (*host)(c).MemoryIsScarce()
		}
		return some
	}
	pgtest.Eventually(t, "the waiting query has used up its cluster's part", func() bool { return scarce("stuck") })
	if scarce("well") {
		t.Error("the other cluster's client is slowed")
	}
	if _, err := holder.Exec(t.Context(), "COMMIT"); err != nil {
		t.Error(err)
	}
	if err := <-answered; err != nil {
		t.Error(err)
	}
}
