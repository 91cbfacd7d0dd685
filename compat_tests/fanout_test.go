package compat_test

import (
	"bytes"
	"flag"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

var (
	gatewayCases = flag.String("gateway-cases", "testdata/listen.cases,testdata/bursts.cases,testdata/signals.cases", "the files of cases to play through a gateway")
	markerCases  = flag.String("marker-cases", "testdata/listen.cases", "the files of cases to play with the marker as the barrier")
	manyChannels = flag.Int("thousands", 4, "how many thousand channels the shared connection must bring back")
)

func playCasesIn(t *testing.T, layout func(*testing.T) rig.Layout, files string) {
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		return layout(t).Start(t, dsn(stage.Postgres, "postgres"), poolOfFour()).Addr
	}, strings.Split(files, ",")...)
}

func TestCasesThroughAGateway(t *testing.T) {
	t.Parallel()
	playCasesIn(t, func(*testing.T) rig.Layout { return rig.Layout{Gateway: true} }, *gatewayCases)
}

// untested makes Postgres pass for a version on which a Sync is not known to be a barrier.
func untested(t *testing.T) rig.Layout {
	return rig.Layout{ListenDSN: dsn(link.Options{Replies: func(frame []byte) []byte {
		if frame[0] == 'S' && bytes.HasPrefix(frame[wire.HeaderSize:], []byte("server_version\x00")) {
			return wire.Append(nil, 'S', "server_version\x0019devel\x00")
		}
		return frame
	}}.New(t, postgres(t)).Addr, "postgres")}
}

func TestCasesWithTheMarkerAsBarrier(t *testing.T) {
	t.Parallel()
	playCasesIn(t, untested, *markerCases)
}

// inBothLayouts runs a test on a proxy and on a gateway.
func inBothLayouts(t *testing.T, test func(*testing.T, rig.Layout)) {
	t.Parallel()
	for name, gateway := range map[string]bool{"proxy": false, "gateway": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, rig.Layout{Gateway: gateway})
		})
	}
}

// The crowd reads nothing until the bystanders have been served, so they cannot have waited for it.
func TestAFloodKeepsNoBystanderWaiting(t *testing.T) {
	inBothLayouts(t, func(t *testing.T, layout rig.Layout) {
		const count = 1000
		s := newSceneIn(t, layout, postgres(t), poolOf(4))
		crowd, others := make([]rig.Client, 12), make([]rig.Client, 6)
		for i := range crowd {
			crowd[i] = s.connect()
			crowd[i].Run("LISTEN busy")
		}
		for i := range others {
			others[i] = s.connect()
			others[i].Run("LISTEN quiet")
		}
		s.Direct.Run(fmt.Sprintf("SELECT count(pg_notify('busy', rpad(i::text, 7000))) FROM generate_series(1, %d) i; NOTIFY quiet, 'prompt'", count))
		for _, c := range others {
			c.Hears("prompt")
			c.Expect("SELECT 1", "1")
		}
		s.connect().Expect("SELECT 2", "2")
		if busy := s.Router.Channels()[0]; busy.QueuedBytes == 0 || s.Router.Rate(busy.Database, "busy") == 0 {
			t.Errorf("the flood cannot be found: %+v", busy)
		}
		for _, c := range crowd {
			for i := range count {
				if m := c.Receive(); strings.TrimSpace(m.Payload) != strconv.Itoa(i+1) {
					t.Fatalf("got %.80s in place of notification %d", m.Text, i+1)
				}
			}
		}
	})
}

func TestAFloodBeyondTheTotalBoundDropsOnlyWhoIsBehind(t *testing.T) {
	inBothLayouts(t, func(t *testing.T, layout rig.Layout) {
		layout.Fanout = fanout.Options{MaxTotalBytes: 4 << 20}
		s := newSceneIn(t, layout, postgres(t), poolOf(4))
		keeper, sleeper := s.connect(), s.connect()
		keeper.Run("LISTEN busy")
		sleeper.Run("LISTEN busy")
		for round := 0; !strings.Contains(s.Log(), "total_overflow"); round++ {
			s.Direct.Run(fmt.Sprintf("SELECT count(pg_notify('busy', rpad(i::text, 7000))) FROM generate_series(%d, %d) i", 100*round, 100*round+99))
			for i := range 100 {
				keeper.Hears(fmt.Sprintf("%-7000d", 100*round+i))
			}
		}
		requireReport(t, sleeper.Rest(), "FATAL", "54000", "total_overflow")
		keeper.Expect("SELECT 1", "1")
	})
}

func TestTheSharedConnectionComesBackInPieces(t *testing.T) {
	inBothLayouts(t, func(t *testing.T, layout rig.Layout) {
		var largest atomic.Int64
		layout.ListenDSN = dsn(link.Options{Requests: func(frame []byte) []byte {
			largest.Store(max(largest.Load(), int64(bytes.Count(frame, []byte(`LISTEN "`)))))
			return frame
		}}.New(t, postgres(t)).Addr, "postgres")
		settings := poolOf(4)
		settings.WarnOnLoss = true
		s := newSceneIn(t, layout, postgres(t), settings)
		listeners := make([]rig.Client, *manyChannels)
		for i := range listeners {
			var sql strings.Builder
			for channel := range 1000 {
				fmt.Fprintf(&sql, "LISTEN c%d_%d;", i, channel)
			}
			listeners[i] = s.connect()
			listeners[i].Run(sql.String())
		}
		s.Direct.Run("SELECT pg_terminate_backend(pid)" + proxyBackends + " AND application_name = 'pgherald listener'")
		for i, c := range listeners {
			requireReport(t, c.Next(1), "WARNING", "08006", "_lost")
			requireReport(t, c.Next(1), "WARNING", "08006", "gap_ended")
			s.Direct.Run(fmt.Sprintf("NOTIFY c%d_%d, 'back'", i, 7*i))
			c.Hears("back")
		}
		if largest.Load() > 1000 {
			t.Errorf("one query had %d LISTENs", largest.Load())
		}
	})
}

func TestAConnectionThatHearsNothingIsNoticed(t *testing.T) {
	inBothLayouts(t, func(t *testing.T, layout rig.Layout) {
		layout.ListenDSN = dsn(link.Options{Replies: func(frame []byte) []byte {
			if frame[0] == 'A' {
				return nil
			}
			return frame
		}}.New(t, postgres(t)).Addr, "postgres")
		listener := newSceneIn(t, layout, postgres(t), poolOf(1)).connect()
		listener.Run("LISTEN ch")
		requireReport(t, listener.Rest(), "FATAL", "08006", "notifications do not arrive")
	})
}

func TestTwoProxiesDoNotHearEachOthersMarkers(t *testing.T) {
	t.Parallel()
	first := newSceneIn(t, untested(t), postgres(t), poolOf(2))
	second := untested(t).Start(t, dsn(postgres(t), "postgres"), poolOf(2))
	var clients sync.WaitGroup
	for i, c := range []rig.Client{first.connect(), rig.Connect(t, second.Addr, first.Database)} {
		c.Run(fmt.Sprint("LISTEN own", i))
		clients.Go(func() {
			for round := range 100 {
				if heard := c.Query(fmt.Sprintf("NOTIFY own%d, '%d'", i, round)).Only("A"); len(heard) != 1 || heard[0].Payload != strconv.Itoa(round) {
					t.Errorf("in round %d came %v", round, heard)
					return
				}
			}
		})
	}
	clients.Wait()
	if received := first.Router.Stats().Received; received != 100 {
		t.Errorf("a proxy has received %d notifications", received)
	}
}

func TestNoBackendWaitsForASilentHub(t *testing.T) {
	t.Parallel()
	s := newSceneIn(t, rig.Layout{Gateway: true, HubLink: true}, postgres(t), poolOf(2))
	before, after := []rig.Client{s.connect(), s.connect()}, []rig.Client{s.connect(), s.connect()}
	for _, c := range append(before, after...) {
		c.Run("LISTEN ch")
	}
	for _, c := range after {
		c.Run("BEGIN")
	}
	s.HubLink.BlackHole()
	for i, c := range after {
		c.Send(query(fmt.Sprintf("NOTIFY ch, '%d'; COMMIT", i)))
	}
	for _, c := range before {
		c.Send(query("SELECT 1"))
	}
	for _, c := range []rig.Client{s.connect(), s.connect()} {
		c.Run("BEGIN; SELECT 1")
		defer c.Close()
		if c.Send(query("COMMIT")); c.Replies().Err() != nil {
			t.Fatal("a bystander has failed")
		}
	}
	s.HubLink.Heal()
	for i, c := range after {
		reply := c.Replies()
		if own := fmt.Sprint(reply); reply.Err() != nil || strings.Count(own, "from itself") != 1 {
			t.Errorf("sender %d got %v", i, reply)
		}
	}
	for _, c := range before {
		if reply := c.Replies(); reply.Err() != nil || len(reply.Only("D")) != 1 {
			t.Errorf("a listener got %v", reply)
		}
	}
}

func TestAGatewayRefusesAHubOnAnotherCluster(t *testing.T) {
	t.Parallel()
	elsewhere := pgtest.Start(t, localpg.Options{})
	gateway := rig.Layout{Gateway: true, ListenDSN: dsn(elsewhere.Addr(), "postgres")}.Start(t, dsn(postgres(t), "postgres"), poolOf(1))
	requireReport(t, rig.Connect(t, gateway.Addr, "postgres").Query("LISTEN ch"), "ERROR", "08006", "another Postgres cluster")
}
