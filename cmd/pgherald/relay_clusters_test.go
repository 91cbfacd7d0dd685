package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestARelayRunsAndIsDroppedOnItsCluster(t *testing.T) {
	t.Parallel()
	servers := map[string]*localpg.Server{"default": pgtest.Start(t, localpg.Options{}), "other": pgtest.Start(t, localpg.Options{})}
	for _, server := range servers {
		pgtest.Exec(t, server.DSN("postgres"), outboxTable)
	}
	relaysOn := func(clusters ...string) string {
		text := fmt.Sprintf("upstream = %q\n[clusters.other]\nupstream = %q\n", servers["default"].DSN("postgres"), servers["other"].DSN("postgres"))
		for _, name := range clusters {
			text += fmt.Sprintf("[[relay]]\ncluster = %q\ntable = 'outbox'\nto = 'jobs:%[1]s'\n", name)
		}
		return configFile(t, text)
	}
	p := cmdtest.Start(t, "relay", "--config", relaysOn("default", "other"), "--http-listen", "127.0.0.1:0")
	p.AwaitLogCount("relay is relaying", 2)
	for name, server := range servers {
		conn := pgtest.Connect(t, server.DSN("postgres"))
		mustExec(t, conn, "INSERT INTO outbox VALUES (1, '7', 'made')")
		line := fmt.Sprintf(`pgherald_relay_events_total{cluster=%q,database="postgres",relay="outbox"} 1`, name)
		pgtest.Eventually(t, "the metrics have "+line, func() bool { return strings.Contains(relayMetrics(t, p), line) })
		if queues := relayQuery[string](t, conn, "SELECT string_agg(queue, ' ') FROM pgherald.jobs"); queues != name {
			t.Errorf("%s has jobs in: %s", name, queues)
		}
	}
	if err := p.Stop(); err != nil {
		t.Fatal(err)
	}

	for want, args := range map[string][]string{
		`there is no cluster "third"`: {"--config", relaysOn("third")},
		"two [[relay]] sections":      {"--config", relaysOn("other", "other")},
		"several [[relay]] sections":  {"drop", "--config", relaysOn("default", "other"), "--name", "outbox"},
	} {
		if _, stderr, err := cmdtest.Run(t, append([]string{"relay"}, args...)...); err == nil || !strings.Contains(stderr, want) {
			t.Errorf("relay %v: %v\n%s", args, err, stderr)
		}
	}
	if _, stderr, err := cmdtest.Run(t, "relay", "drop", "--config", relaysOn("other"), "--name", "outbox"); err != nil {
		t.Fatal(err, stderr)
	}
	for name, want := range map[string]int{"default": 1, "other": 0} {
		conn := pgtest.Connect(t, servers[name].DSN("postgres"))
		if slots := relayQuery[int](t, conn, "SELECT count(*) FROM pg_replication_slots"); slots != want {
			t.Errorf("%s has %d slots", name, slots)
		}
	}
}
