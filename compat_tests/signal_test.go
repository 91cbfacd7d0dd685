package compat_test

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

func TestASignalReachesAClientAnywhereOnTheHub(t *testing.T) {
	t.Parallel()
	direct := dsn(postgres(t), "postgres")
	hub := rig.Layout{Hub: true}.Start(t, direct, poolOf(2))
	first := rig.Layout{HubOf: hub}.Start(t, direct, poolOf(2))
	second := rig.Layout{HubOf: hub}.Start(t, direct, poolOf(2))
	observer := pgtest.Connect(t, direct)
	const query = "SELECT pg_sleep(600) AS awaiting_a_signal"
	awaitSleepers := func(want int) {
		t.Helper()
		pgtest.Eventually(t, "the query starts or ends", func() bool {
			var got int
			const sleepers = "SELECT count(*) FROM pg_stat_activity WHERE query = $1 AND wait_event = 'PgSleep'"
			err := observer.QueryRow(t.Context(), sleepers, query).Scan(&got)
			return err == nil && got == want
		})
	}
	expect := func(err error, want string) {
		t.Helper()
		if report, ok := errors.AsType[*pgconn.PgError](err); !ok || report.Severity+" "+report.Code != want {
			t.Fatalf("got %v, want %s", err, want)
		}
	}
	for _, route := range [][2]*rig.Proxy{{first, first}, {first, second}, {first, hub}, {hub, second}} {
		from, to := route[0], route[1]
		send := func(conn *pgconn.PgConn, signal wire.Signal) {
			t.Helper()
			if role, found := from.SignalAnywhere(t.Context(), "", conn.PID(), signal); !found || role != "postgres" {
				t.Fatalf("signal %d: role %q, found %t", signal, role, found)
			}
		}
		busy := pgtest.Connect(t, dsn(to.Addr, "postgres")).PgConn()
		send(busy, wire.SignalNone)
		send(busy, wire.SignalCancel) // of an idle client, which must not notice
		for _, signal := range []wire.Signal{wire.SignalCancel, wire.SignalTerminate} {
			running := busy.Exec(t.Context(), query)
			awaitSleepers(1)
			send(busy, signal)
			expect(running.Close(), map[wire.Signal]string{wire.SignalCancel: "ERROR 57014", wire.SignalTerminate: "FATAL 57P01"}[signal])
			awaitSleepers(0)
		}
		if _, found := from.SignalAnywhere(t.Context(), "", busy.PID(), wire.SignalNone); found {
			t.Error("a client that was terminated is still found")
		}
		idle := pgtest.Connect(t, dsn(to.Addr, "postgres")).PgConn()
		send(idle, wire.SignalTerminate)
		expect(idle.WaitForNotification(t.Context()), "FATAL 57P01")
	}
}
