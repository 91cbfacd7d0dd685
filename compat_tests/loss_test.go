package compat_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestOnLoss(t *testing.T) {
	t.Parallel()
	const setting = "pgherald.on_loss"
	for _, warnByDefault := range []bool{false, true} {
		t.Run(fmt.Sprintf("warn by default %t", warnByDefault), func(t *testing.T) {
			settings := poolOf(4)
			settings.WarnOnLoss = warnByDefault
			s := newScene(t, settings)
			opposite := map[bool]string{false: "warn", true: "close"}[warnByDefault]
			set := "SET " + setting + " = " + opposite
			ways := []struct {
				startup   []string
				sql       string
				overrides bool
			}{
				{},
				{startup: []string{setting, opposite}, overrides: true},
				{startup: []string{"options", "-c " + setting + "=" + opposite}, overrides: true},
				{startup: []string{setting, opposite}, sql: "RESET ALL", overrides: true},
				{sql: set, overrides: true},
				{sql: "SET PgHerald.On_Loss TO '" + strings.ToUpper(opposite) + "'", overrides: true},
				{sql: "SELECT set_config('" + setting + "', '" + opposite + "', false)", overrides: true},
				{sql: set + "; COMMIT; RESET " + setting},
				{sql: "BEGIN; " + set + "; ROLLBACK"},
				{sql: "BEGIN; SET LOCAL " + setting + " = " + opposite + "; COMMIT"},
			}
			listeners := make([]rig.Client, len(ways))
			for i, way := range ways {
				listeners[i] = s.connect(way.startup...)
				listeners[i].Run("LISTEN ch")
				listeners[i].Run(way.sql)
			}
			bystander := s.connect()

			s.Direct.Run("SELECT pg_terminate_backend(pid)" + proxyBackends)
			for i, way := range ways {
				t.Run(fmt.Sprint(way.startup, way.sql), func(t *testing.T) {
					listener := listeners[i].In(t)
					if way.overrides == warnByDefault {
						requireReport(t, listener.Rest(), "FATAL", "08", "notifications")
						return
					}
					requireReport(t, listener.Next(1), "WARNING", "", "notifications")
					s.in(t).awaitRecovery(listener)
				})
			}
			if reply := bystander.Run("SELECT 1"); len(reply.Only("N")) > 0 {
				t.Errorf("a client that never listened got %v", reply)
			}
			if !strings.Contains(s.Log(), "level=WARN") {
				t.Errorf("the loss was not logged:\n%s", s.Log())
			}
		})
	}
}

// awaitRecovery requires that a warned listener on ch hears again without a new LISTEN.
func (s scene) awaitRecovery(listener rig.Client) {
	s.T.Helper()
	round := 0
	pgtest.Eventually(s.T, "the listener hears again", func() bool {
		round++
		payload := fmt.Sprint(s.T.Name(), round)
		s.Direct.Run("SELECT pg_notify('ch', $x$" + payload + "$x$)")
		reply := listener.Query("")
		if reply[len(reply)-1].Last() {
			s.T.Fatalf("a listener that wants warnings got %v", reply)
		}
		heard := reply.Only("A")
		return len(heard) > 0 && heard[len(heard)-1].Payload == payload
	})
}

// A misspelt value must not pass for a choice.
func TestOnLossRefusesAnUnknownValue(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(4))
	requireReport(t, rig.Dial(t, s.Addr).Login(s.Database, "pgherald.on_loss", "wran"), "FATAL", "22023", "on_loss")
	reply := s.connect().Query("SET pgherald.on_loss = wran")
	if reports := reply.Only("EN"); len(reports) != 1 || !strings.Contains(reports[0].Text, "on_loss") {
		t.Errorf("got %v, want a word about on_loss", reply)
	}
}

func TestOverflowWarnsAtThePlaceOfTheGap(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(4))
	listener, witness := s.connect("pgherald.on_loss", "warn"), s.connect()
	listener.Run("LISTEN ch")
	witness.Run("LISTEN done")
	listener.Run("BEGIN")
	const count = 1500 // over 8 MiB
	s.Direct.Run(fmt.Sprintf("SELECT count(pg_notify('ch', rpad(i::text, 7000))) FROM generate_series(1, %d) i", count))
	s.Direct.Run("NOTIFY done")
	witness.Hears("")
	pgtest.Eventually(t, "the queue overflows", func() bool { return strings.Contains(s.Log(), "queue_overflow") })
	seen := listener.Run("COMMIT")
	s.Direct.Run(fmt.Sprintf("NOTIFY ch, '%d'", count+1))
	seen = append(seen, listener.Run("SELECT 1")...)

	next, warned, gaps := 1, false, 0
	for _, m := range seen.Only("AN") {
		if m.Kind == 'N' {
			requireReport(t, rawclient.Messages{m}, "WARNING", "", "notifications")
			warned = true
			continue
		}
		number, _ := strconv.Atoi(strings.TrimSpace(m.Payload))
		if number < next || number > next && !warned {
			t.Fatalf("got notification %d in place of %d, and no warning", number, next)
		}
		if number > next {
			gaps++
		}
		next, warned = number+1, false
	}
	if next != count+2 || gaps == 0 {
		t.Fatalf("the last notification was %d, behind %d gaps; want %d behind at least one", next-1, gaps, count+1)
	}
}
