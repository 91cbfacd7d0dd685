package gateway_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func TestABlackHoledHubIsNoticed(t *testing.T) {
	f := newFleet(t)
	path := link.New(t, f.hub().GRPCAddr)
	gateway := f.gateway(path.Addr)
	closed, warned := f.listen(gateway, "close"), f.listen(gateway, "warn")
	f.publish(100, 10)
	closed.hearsAll()

	path.BlackHole()
	began := time.Now()
	f.publish(100, 10)
	f.ConnectTo(gateway.Addr).Run("SELECT 1")
	cannotListen(f.ConnectTo(gateway.Addr), "the hub does not answer")
	closed.isClosed()
	warned.isTold("WARNING", "hub_lost")
	if took := time.Since(began); took > rig.LossDeadline {
		t.Errorf("the listeners were told after %v", took)
	}
	path.Heal()
	warned.recovers()
}

func TestAKilledHubIsReplacedByTheNext(t *testing.T) {
	f := newFleet(t)
	first, second := f.hub(), f.hub()
	gateway := f.gateway(first.GRPCAddr + "," + second.GRPCAddr)
	gateway.AwaitLogCount("hub reached", 2)
	closed, warned := f.listen(gateway, "close"), f.listen(gateway, "warn")
	f.publish(100, 10)
	f.awaitListenConnections(1)

	first.Kill()
	began := time.Now()
	f.publish(100, 10)
	closed.isClosed()
	warned.isTold("WARNING", "hub_lost")
	if took := time.Since(began); took > rig.LossDeadline {
		t.Errorf("the listeners were told after %v", took)
	}
	warned.recovers()

	if err := second.Stop(); err != nil {
		t.Error(err)
	}
	warned.isTold("WARNING", "the hub is shutting down")
	cannotListen(f.ConnectTo(gateway.Addr), "no hub can be used")
	warned.Run("SELECT 1")
	f.hub("--grpc-listen", first.GRPCAddr)
	warned.recovers()
}

func TestAKilledGatewaysChannelsAreReleased(t *testing.T) {
	f := newFleet(t)
	hub := f.hub()
	doomed, other := f.gateway(hub.GRPCAddr, "--gateway-name", "doomed"), f.gateway(hub.GRPCAddr)
	victim, survivor := f.listen(doomed, "close"), f.listen(other, "close")
	victim.Run("LISTEN only_there")
	f.awaitListenConnections(1)
	console := rig.Connect(t, hub.Addr, "pgherald")
	hubListens := func() bool {
		for _, row := range console.Run("SHOW CHANNELS").Only("D") {
			if strings.Contains(row.Text, "only_there") {
				return true
			}
		}
		return false
	}
	if !hubListens() {
		t.Fatal("the hub does not show the gateway's channel")
	}

	doomed.Kill()
	f.publish(100, 10)
	if m := victim.follow(false); m.Kind != rawclient.Closed {
		t.Errorf("the killed gateway's listener got %v", m)
	}
	survivor.hearsAll()
	pgtest.Eventually(t, "the hub has released the channel", func() bool { return !hubListens() })
	survivor.Close()
	f.awaitListenConnections(0)
}

func TestACutStreamIsResumedUnnoticed(t *testing.T) {
	f := newFleet(t)
	hub := f.hub()
	path := link.New(t, hub.GRPCAddr)
	gateway := f.gateway(path.Addr)
	l := f.listen(gateway, "close")
	for range 5 {
		f.publish(500, 100)
		path.BlackHole() // What is sent now is lost on the way,
		f.publish(500, 100)
		l.Send(&pgproto3.Query{String: "LISTEN a"})
		path.Heal() // and the connection is closed.
		for reply := ""; reply != "CZ"; {
			if reply += string(l.follow(false).Kind); !strings.HasPrefix("CZ", reply) {
				t.Fatalf("LISTEN was answered with messages of the kinds %q", reply)
			}
		}
		f.publish(500, 100)
		l.hearsAll()
	}
	gateway.AwaitLog("stream from the hub resumed")
}

func TestAStalledGatewayHarmsNoOther(t *testing.T) {
	f := newFleet(t)
	hub := f.hub("--grpc-replay-size", "1MiB", "--max-client-lag", "4MiB")
	stalled := f.gateway(hub.GRPCAddr, "--gateway-name", "stalled")
	victim, others := f.listen(stalled, "close"), []*listener{f.listen(f.gateway(hub.GRPCAddr), "close"), f.listen(hub, "close")}
	stalled.Signal(syscall.SIGSTOP)
	for range 10 {
		f.publish(100, 7000)
		for _, l := range others {
			l.hearsAll()
		}
	}
	hub.AwaitLog(`msg="gateway detached" gateway=stalled`)
	stalled.Signal(syscall.SIGCONT)
	victim.isClosed()
	again := f.listen(stalled, "close")
	f.publish(100, 10)
	again.hearsAll()
}

func TestOnlyTheRightTokenAndCertificateAreServed(t *testing.T) {
	f := newFleet(t)
	authority := testcert.NewAuthority(t)
	own, theirs := authority.Issue(t), authority.Issue(t, "gateway")
	hub := f.hub("--grpc-token", "right-token", "--grpc-tls-cert-file", own.CertFile, "--grpc-tls-key-file", own.KeyFile, "--grpc-tls-ca-file", authority.CertFile)
	gateway := func(token string, args ...string) *cmdtest.Process {
		return f.gateway(hub.GRPCAddr, append(args, "--hub-token", token, "--hub-tls-ca-file", authority.CertFile)...)
	}
	certificate := []string{"--hub-tls-cert-file", theirs.CertFile, "--hub-tls-key-file", theirs.KeyFile}
	wrong := gateway("wrong-token", certificate...)
	cannotListen(f.ConnectTo(wrong.Addr), "token is missing or wrong")
	wrong.AwaitLog("token is missing or wrong")
	cannotListen(f.ConnectTo(gateway("right-token").Addr), "no hub can be used")
	l := f.listen(gateway("right-token", certificate...), "close")
	f.publish(100, 10)
	l.hearsAll()
	if logs := hub.Log() + wrong.Log(); strings.Contains(logs, "-token") {
		t.Errorf("a token is in the log:\n%s", logs)
	}
}

func TestBadSettingsAreRefusedBeforeAnyPortOpens(t *testing.T) {
	t.Parallel()
	certificate := testcert.NewAuthority(t).Issue(t)
	for command, want := range map[string]string{
		"serve --grpc-listen 0.0.0.0:0":                                                "not a loopback address",
		"serve --grpc-listen :0 --grpc-token t":                                        "not a loopback address",
		"serve --grpc-listen 127.0.0.1:0 --grpc-tls-cert-file " + certificate.CertFile: "--grpc-tls-key-file",
		"gateway":                 "--hub",
		"gateway --hub localhost": "not host:port",
		"gateway --hub localhost:1 --hub-tls-ca-file " + certificate.KeyFile: "no certificate",
	} {
		_, stderr, err := cmdtest.Run(t, append(strings.Fields(command), "--upstream", pgtest.Shared(t).DSN("postgres"), "--listen", "127.0.0.1:0")...)
		if err == nil || !strings.Contains(stderr, want) {
			t.Errorf("%s: got %v and %q, want %q", command, err, stderr, want)
		}
	}
}

func TestACancelRequestMayLandAnywhere(t *testing.T) {
	f := newFleet(t)
	hub := f.hub()
	one, two := f.gateway(hub.GRPCAddr), f.gateway(hub.GRPCAddr)
	one.AwaitLog("hub reached")
	two.AwaitLog("hub reached")
	for _, route := range [][2]*cmdtest.Process{{one, two}, {one, hub}, {hub, two}} {
		c := f.ConnectTo(route[0].Addr)
		c.Send(&pgproto3.Query{String: "SELECT pg_sleep(600)"})
		f.Direct.Until("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'", "1")
		if err := rawclient.Cancel(route[1].Addr, c.Key, pgtest.Patience); err != nil {
			t.Fatal(err)
		}
		if reports := c.Replies().Only("E"); len(reports) != 1 || reports[0].Code != "57014" {
			t.Fatalf("the query ended with %v", reports)
		}
		c.Run("SELECT 1")
	}
}
