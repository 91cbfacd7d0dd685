package compat_test

import (
	"flag"
	"testing"

	"github.com/pgherald/pgherald/internal/cmdtest"
)

var gatewayCases = flag.String("gateway-cases", "testdata/listen.cases", "the files of cases to play through a gateway")

func TestCasesThroughAGateway(t *testing.T) {
	t.Parallel()
	playCases(t, startGateway, *gatewayCases)
}

// startGateway runs the binary twice: as a hub, and as a gateway with a pool of four.
func startGateway(t *testing.T, upstream string) (addr string) {
	hub := cmdtest.Serve(t, upstream, "--grpc-listen", "127.0.0.1:0")
	return cmdtest.Start(t, "gateway", "--hub", hub.GRPCAddr, "--upstream", upstream, "--listen", "127.0.0.1:0", "--auth", "trust",
		"--pool-size", "4", "--query-wait-timeout", poolOfFour().Pool.WaitTimeout.String()).Addr
}
