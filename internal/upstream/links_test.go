package upstream

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

type countingBudget struct{ held atomic.Int64 }

func (b *countingBudget) Reserve(context.Context) (func(), error) {
	b.held.Add(1)
	return func() { b.held.Add(-1) }, nil
}

func (*countingBudget) MakeRoom() {}

func TestEveryConnectionOutsideAPoolCountsUntilItIsClosed(t *testing.T) {
	server, budget := must(New(pgtest.Shared(t).DSN("postgres"))), &countingBudget{}
	server.SetBudget(budget)
	pooled := superuser
	pooled.Pooled = true
	service, kept := must(server.ConnectService(t.Context(), "")), must(pgx.ConnectConfig(t.Context(), server.ServiceConfig("")))
	tunnel, backend := must(server.Connect(t.Context(), superuser)), must(server.Connect(t.Context(), pooled))
	_, serviceErr := server.ConnectService(t.Context(), "absent")
	_, tunnelErr := server.Connect(t.Context(), Login{User: "absent", Database: "postgres"})
	if err := service.CancelRequest(t.Context()); err != nil || serviceErr == nil || tunnelErr == nil || budget.held.Load() != 3 {
		t.Errorf("%d count; %v, %v, %v", budget.held.Load(), err, serviceErr, tunnelErr)
	}
	_, _, _, _ = service.Close(t.Context()), kept.Close(t.Context()), tunnel.Close(), backend.Close()
	if budget.held.Load() != 0 || len(server.links.all) != 0 {
		t.Errorf("%d still count, and %d are remembered", budget.held.Load(), len(server.links.all))
	}
}

func TestAConfigurationThatIsKeptFollowsAReload(t *testing.T) {
	postgres := pgtest.Shared(t)
	role := pgtest.Database(t, postgres) + "_role"
	pgtest.Exec(t, postgres.DSN("postgres"), "CREATE ROLE "+role+" LOGIN")
	gone := must(net.Listen("tcp", "127.0.0.1:0"))
	_ = gone.Close()
	server := must(New(fmt.Sprintf("postgres://absent@%s/postgres?sslmode=disable", gone.Addr())))
	kept := server.ServiceConfig("")
	if _, err := server.ConnectService(t.Context(), ""); !IsAway(err) {
		t.Fatalf("got %v", err)
	}
	if _, err := server.Reload("port=many"); err == nil {
		t.Error("a bad DSN was taken")
	}
	must(server.Reload(fmt.Sprintf("postgres://%s@%s/postgres?sslmode=disable", role, postgres.Addr())))()
	conn := must(pgx.ConnectConfig(t.Context(), kept))
	defer closeService(conn.PgConn())
	if got := conn.PgConn().ParameterStatus("session_authorization"); got != role {
		t.Errorf("it is connected as %s", got)
	}

	// Waiting would not mend a fault in the settings.
	must(server.Reload(fmt.Sprintf("postgres://postgres@%s/postgres?require_auth=scram-sha-256", postgres.Addr())))()
	if _, err := server.ConnectService(t.Context(), ""); err == nil || IsAway(err) {
		t.Errorf("got %v", err)
	}
}
