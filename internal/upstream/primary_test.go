package upstream

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestAFailedSearchIsSharedOnlyIfItBeganAfterTheCall(t *testing.T) {
	addr := pgtest.Shared(t).Addr()
	server := must(New(fmt.Sprintf("postgres://postgres@%s,%s/postgres", addr, addr))).target.Load()
	none := errors.New("no primary")
	for offset, want := range map[time.Duration]error{-time.Hour: nil, time.Hour: none} {
		server.searched.Store(&search{err: none, began: time.Now().Add(offset)})
		if err := server.findPrimary(t.Context(), nil); !errors.Is(err, want) {
			t.Errorf("begun %v from the call: got %v, want %v", offset, err, want)
		}
	}
}

func TestConnectionsFollowThePrimary(t *testing.T) {
	first := pgtest.Start(t, localpg.Options{})
	second := pgtest.Start(t, localpg.Options{StandbyOf: first})
	dsn := fmt.Sprintf("postgres://postgres@%s,%s/postgres", second.Addr(), first.Addr())
	watched, unwatched := must(New(dsn)), must(New(dsn))
	kept := watched.ServiceConfig("")
	expect := func(server *Server, want *localpg.Server) {
		t.Helper()
		backend := query(connect(t, server, superuser), "SHOW port")
		service := must(server.ConnectService(t.Context(), ""))
		defer closeService(service)
		direct := must(pgx.ConnectConfig(t.Context(), kept))
		defer closeService(direct.PgConn())
		got := []string{"127.0.0.1:" + backend, service.Conn().RemoteAddr().String(), direct.PgConn().Conn().RemoteAddr().String(), server.Primary()}
		if strings.Count(fmt.Sprint(got), want.Addr()) != len(got) {
			t.Fatalf("got %v, want %s", got, want.Addr())
		}
	}
	expect(watched, first)
	expect(unwatched, first)
	if _, err := watched.Connect(t.Context(), Login{User: "absent", Database: "postgres"}); told(err) != `28000 role "absent" does not exist` {
		t.Errorf("a refusal became %v", err)
	}
	if got := query(connect(t, must(New(second.DSN("postgres"))), superuser), "SELECT pg_is_in_recovery()"); got != "t" {
		t.Errorf("a standby that is the only host: %s", got)
	}

	ctx, cancel := context.WithCancel(t.Context())
	moved, ended := make(chan string, 10), make(chan error)
	go func() { ended <- watched.Watch(ctx, func(string) { moved <- watched.Primary() }) }()
	defer func() {
		cancel()
		if err := <-ended; err != nil || len(moved) > 0 {
			t.Errorf("%v, and %d moves too many", err, len(moved))
		}
	}()

	first.Stop()
	_, err := watched.Connect(t.Context(), superuser)
	if got := told(err); !strings.HasPrefix(got, "08006 could not find the Postgres primary") || !strings.Contains(got, second.Addr()+": server is in standby mode") {
		t.Errorf("without a primary: %s", got)
	}
	pgtest.Exec(t, second.DSN("postgres"), "SELECT pg_promote()")
	select {
	case got := <-moved:
		if got != second.Addr() {
			t.Fatal(got)
		}
	case <-time.After(pgtest.Patience):
		t.Fatal("the move was not noticed")
	}
	expect(watched, second)

	// The old primary comes back as a standby, to a Server that has noticed nothing.
	if err := os.WriteFile(filepath.Join(first.Dir, "data", "standby.signal"), nil, 0o666); err != nil {
		t.Fatal(err)
	}
	if err := first.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
	expect(unwatched, second)
}
