package compat_test

import (
	"context"
	"flag"
	"log/slog"
	"net"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy"
)

var gatewayCases = flag.String("gateway-cases", "testdata/listen.cases", "the files of cases to play through a gateway")

func TestCasesThroughAGateway(t *testing.T) {
	t.Parallel()
	playCases(t, startGateway, *gatewayCases)
}

// startGateway runs a hub and a gateway inside the test's process, and returns the gateway's address.
func startGateway(t *testing.T, stage *conversation.Stage) string {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	log := slog.New(slog.DiscardHandler)
	hubSocket, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	clientSocket, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	postgres, err := upstream.New(dsn(stage.Postgres, "postgres"))
	must(err)
	authenticator, err := auth.New(auth.Config{Upstream: postgres, Log: log, Mode: auth.Trust})
	must(err)
	uplink, err := fanout.NewUplink(fanout.UplinkOptions{Hubs: []string{hubSocket.Addr().String()}, Log: log})
	must(err)
	hubRouter := fanout.New(fanout.Postgres(postgres.ConnectService), fanout.Options{Log: log})
	router := fanout.New(uplink.Source(), fanout.Options{Log: log})
	gateway, err := proxy.New(proxy.Options{Upstream: postgres, Auth: authenticator, Notifications: router, Log: log}, poolOfFour())
	must(err)

	ctx, stop := context.WithCancel(context.Background())
	var parts errgroup.Group
	parts.Go(func() error { return hubRouter.Run(ctx) })
	parts.Go(func() error { return fanout.NewHub(hubRouter, fanout.HubOptions{}).Run(ctx, hubSocket) })
	parts.Go(func() error { return router.Run(ctx) })
	parts.Go(func() error { return gateway.Run(ctx, clientSocket) })
	t.Cleanup(func() {
		stop()
		defer authenticator.Close()
		must(parts.Wait())
	})
	return clientSocket.Addr().String()
}
