//go:build drivers

package main

import (
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestTheWebConsoleShowsStandbys(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	away := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	p := serveReaders(t, []*localpg.Server{primary, standby, away}, "--http-listen", anyLoopbackPort, "--http-password", "sesame")
	away.Stop()
	fallBack(t, p, primary, standby)
	runInChromium(t, "standbys.test.js", p, map[string]any{"primary": primary.Addr(), "standby": standby.Addr(), "away": away.Addr()})
}
