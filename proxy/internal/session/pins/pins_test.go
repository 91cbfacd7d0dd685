package pins

import (
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestTheReadBackFindsEachReasonAndTheScrubEndsIt(t *testing.T) {
	conn := pgtest.Connect(t, pgtest.Shared(t).DSN("postgres")).PgConn()
	run := func(statements ...string) (rows [][]string) {
		results, err := conn.Exec(t.Context(), strings.Join(statements, ";")).ReadAll()
		if err != nil {
			t.Fatal(err)
		}
		for _, result := range results {
			for _, row := range result.Rows {
				values := make([]string, 3)
				for i, value := range row {
					values[i] = string(value)
				}
				rows = append(rows, values)
			}
		}
		return rows
	}
	for _, c := range []struct {
		sql  string
		want Reasons
	}{
		{"SELECT 1", 0},
		{"PREPARE movable AS SELECT 1", 0},
		{"CREATE TEMP TABLE t() ON COMMIT DROP; SELECT pg_advisory_xact_lock(1)", 0},
		{"CREATE TEMP SEQUENCE s", Temp},
		{"SELECT pg_advisory_lock_shared(1)", Lock},
		{"DECLARE c CURSOR WITH HOLD FOR SELECT 1", Cursor},
		{"PREPARE hidden AS SELECT 1", Statement},
		{"SELECT pg_create_physical_replication_slot('s', false, true)", Slot},
	} {
		var s State
		check := func(when string, want Reasons) {
			s.Adopt(run(s.ReadBack()...), func(name string) bool { return name == "movable" })
			if s.Held() != want || s.Suspicious() || s.HasStatement("hidden") != (want == Statement) {
				t.Errorf("%s %s: held by %q, want %q", when, c.sql, s.Held(), want)
			}
		}
		run(c.sql)
		s.MayCreate(Objects | Lock)
		check("after", c.want)
		run("DISCARD ALL")
		s.MayRemove(Objects | Lock)
		check("after the scrub of", c.want&BeyondScrub)
	}
}

func TestLocksAreCountedUntilOneIsUnseen(t *testing.T) {
	var s State
	s.Locked()
	s.Locked()
	if s.Unlocked(); s.Held() != Lock || s.Suspicious() {
		t.Errorf("one of two locks: %+v", s)
	}
	if s.Unlocked(); s.Possible() != 0 {
		t.Errorf("no lock: %+v", s)
	}
	s.MayCreate(Lock)
	s.Adopt([][]string{{"k", "t"}}, nil)
	s.Locked()
	if s.Unlocked(); s.Held() != Lock || !s.Suspicious() {
		t.Errorf("an unknown number: %+v", s)
	}
}

func TestOnlyWhatIsSuspectedIsAsked(t *testing.T) {
	var s State
	s.Pin(Taint | Setting)
	if s.MayRemove(Objects | Lock); len(s.ReadBack()) > 0 {
		t.Errorf("asks %q", s.ReadBack())
	}
	if s.MayCreate(Lock); len(s.ReadBack()) != 1 {
		t.Errorf("asks %q", s.ReadBack())
	}
	if s.Scrubbed(); s.Possible() != Taint {
		t.Errorf("left %q", s.Possible())
	}
}
