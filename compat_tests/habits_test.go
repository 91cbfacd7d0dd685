package compat_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestCasesWithUnnamedStatementsCached(t *testing.T) {
	t.Parallel()
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		settings := withEveryShortcut()
		settings.Pool.Size = 2
		return rig.Start(t, dsn(stage.Postgres, "postgres"), settings).Addr
	}, "testdata/unnamed/*.cases")
}

func TestAnUnnamedStatementThatRepeatsIsPreparedOnlyIfThatIsAskedFor(t *testing.T) {
	t.Parallel()
	for _, cached := range []bool{false, true} {
		settings := poolOf(1)
		settings.CacheUnnamedStatements = cached
		s := newScene(t, settings)
		c := s.connect()
		for range 3 {
			c.Replies(&pgproto3.Parse{Query: "SELECT now(), $1::int"}, &pgproto3.Bind{Parameters: [][]byte{{'1'}}}, &pgproto3.Execute{}, &pgproto3.Sync{})
		}
		if kept := s.Servers()[0].Statements; (kept == 1) != cached {
			t.Errorf("with the cache %v, the backend keeps %d statements", cached, kept)
		}
	}
}

func TestHabitsThatAreKnownNeedNoBackendAndNoReadBack(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	c, holder := s.connect(), s.connect()
	c.Run("SELECT 1")
	answered := []string{"SET statement_timeout = 5000", "SET app.tenant = 7", "RESET ROLE", "RESET statement_timeout", "SET TIME ZONE 'Asia/Tokyo'",
		"SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL", "DISCARD ALL"}
	followed := []string{"SET ROLE other", "SELECT set_config('app.tenant', 'x' || 1, false)", "SELECT pg_try_advisory_lock(1)", "SELECT pg_advisory_unlock(1)", "RESET ROLE"}
	for _, sql := range append(answered, followed...) {
		c.Run(sql)
	}
	before := s.Report().Databases[0]
	for _, sql := range followed {
		c.Run(sql)
	}
	holder.Run("BEGIN")
	for _, sql := range answered {
		c.Run(sql)
	}
	holder.Run("COMMIT")
	pgtest.Eventually(t, "all is counted", func() bool { return s.Report().Databases[0].Answered-before.Answered == 11 })
	if after := s.Report().Databases[0]; after.ReadBacks != before.ReadBacks || before.ReadBacks == 0 || after.SettingsApplied == before.SettingsApplied {
		t.Errorf("counted %+v and then %+v", before, after)
	}
}

// The first call may fail, by which the pool learns the habit.
func TestLastInsertIDWorksBesideOtherClients(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	s.Direct.Run("CREATE TABLE t(id serial)")
	writer, over := s.connect(), make(chan struct{})
	writer.Run("INSERT INTO t VALUES (0)")
	if reply := writer.Query("SELECT lastval()"); !strings.Contains(fmt.Sprint(reply), "RETURNING") {
		t.Errorf("the error does not name the cure: %v", reply)
	}
	var others sync.WaitGroup
	defer others.Wait()
	defer close(over)
	for range 4 {
		c := s.connect()
		others.Go(func() {
			for c.Query("SELECT 1").Err() == nil {
				select {
				case <-over:
					return
				default:
				}
			}
		})
	}
	// The manual promises the value to a client that asks within 250 ms. A round in which the machine stalls for longer does not count.
	const kept = 250 * time.Millisecond
	for id, answered := 1, 0; answered < 200; id++ {
		began := time.Now()
		writer.Run("INSERT INTO t DEFAULT VALUES")
		writer.Run("DEALLOCATE ALL")
		reply := writer.Query([]string{"SELECT lastval()", "SELECT currval('t_id_seq')"}[answered%2])
		took, reports := time.Since(began), reply.Only("E")
		switch {
		case slices.Equal(reply.Column(), []string{fmt.Sprint(id)}):
			answered++
		case took < kept || len(reports) != 1 || reports[0].Code != "55000" || id-answered > 20:
			t.Fatalf("id %d gave %v after %v, with %d answered", id, reply, took, answered)
		}
	}
	writer.Run("INSERT INTO t DEFAULT VALUES")
	pgtest.Eventually(t, "an idle writer gives its backend back", func() bool { return s.Clients()[0].ServerProcessID == 0 })
}
