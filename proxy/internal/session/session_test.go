package session

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/wire"
)

func first(int) int { return 0 }

func TestALossClosesOrWarns(t *testing.T) {
	for _, warn := range []bool{false, true} {
		for _, sql := range []string{"SELECT 1", "BEGIN"} {
			w := newLoneGuest(first)
			w.session.config.WarnOnLoss = warn
			w.toSession = append(query("LISTEN x"), query(sql)...)
			w.run()
			w.feed.loss = wire.Errorf("54000", "lost")
			w.session.Advance()
			w.toSession = query("COMMIT")
			w.run()
			severity := map[bool]string{false: "SFATAL", true: "SWARNING"}[warn]
			if bytes.Count(w.toClient, []byte(severity)) != 1 || w.finished == warn {
				t.Errorf("warn %v after %s: finished %v, %q", warn, sql, w.finished, transcript(w.toClient, w.id))
			}
		}
	}
}

func TestOnlyAClientThatDiesWithItsBackendIsWarnedOfACrash(t *testing.T) {
	for _, code := range []string{"57P01", "57P02"} {
		warning := wire.Append(nil, 'N', "SWARNING", end, "VWARNING", end, "C", code, end, "Mterminating connection", end, end)
		w := newLoneGuest(first)
		w.toSession = query("SELECT 1")
		w.run()
		s := w.session
		s.FromClient(query("SELECT 1"))
		s.backend.Out.Reset()
		s.FromBackend(append(wire.Append(wire.Append(nil, 'C', "SELECT 0", end), 'Z', "I"), warning...))
		w.run()
		if !w.finished || !bytes.Contains(w.toClient, warning) || !bytes.Contains(w.toClient, []byte("SFATAL")) {
			t.Errorf("%s behind a query: finished %v, %q", code, w.finished, transcript(w.toClient, w.id))
		}

		w = newLoneGuest(first)
		w.session.attach(w.take())
		w.session.FromBackend(warning)
		w.toSession = query("SELECT 1")
		w.run()
		if w.finished || bytes.Contains(w.toClient, warning) || !bytes.Contains(w.toClient, []byte("SELECT")) {
			t.Errorf("%s ahead of a query: finished %v, %q", code, w.finished, transcript(w.toClient, w.id))
		}
	}
}

// instantHost has a backend at once and allocates nothing.
type instantHost struct{ *guest }

func (h instantHost) Acquire(Want) *Backend { return h.slots[0].backend }
func (h instantHost) Release(Fate)          {}

func TestAnOrdinaryQueryAllocatesNothing(t *testing.T) {
	const sql = "SELECT abalance FROM accounts WHERE aid = 1"
	result := wire.Append(wire.Append(wire.Append(nil, 'D', "\x00\x01\x00\x00\x00\x010"), 'C', "SELECT 1", end), 'Z', "I")
	bound := append(wire.Append(nil, '2'), result...)
	bind := wire.Append(nil, 'B', end, "s", end, zero, zero, zero)
	for mode, exchange := range map[string][2][]byte{
		"simple":   {query(sql), result},
		"extended": {append(extended(sql), syncMessage...), append(wire.Append(nil, '1'), bound...)},
		"prepared": {append(wire.Append(bind, 'E', end, "\x00\x00\x00\x00"), syncMessage...), bound},
	} {
		w := newLoneGuest(first)
		w.toSession = append(wire.Append(nil, 'P', "s", end, sql, end, zero), syncMessage...)
		w.run()
		s := w.session
		s.host = instantHost{w}
		// The buffers stay, since the race detector makes sync.Pool drop some of what it gets back.
		allocations := testing.AllocsPerRun(100, func() {
			s.FromClient(exchange[0])
			tail := s.backend.Out.Tail()
			*tail = (*tail)[:0]
			if s.FromBackend(exchange[1]); !bytes.Equal(s.Out.Bytes(), exchange[1]) || s.backend != nil {
				t.Fatalf("%s: %q", mode, transcript(s.Out.Bytes(), w.id))
			}
			tail = s.Out.Tail()
			*tail = (*tail)[:0]
		})
		if allocations != 0 {
			t.Errorf("%s: %v allocations", mode, allocations)
		}
	}
}

// Whatever a client sends, its session ends when it hangs up, and leaves no backend in use.
func FuzzClientBytes(f *testing.F) {
	f.Add(slices.Concat(query("LISTEN x;BEGIN"), extended("SELECT set_config($1,'',false)"), syncMessage, query("PREPARE q AS SELECT 1;EXECUTE q")), uint64(1))
	f.Add(slices.Concat(wire.Append(nil, 'P', "s", end, "RESET ALL", end, zero), wire.Append(nil, 'D', "Ss", end), wire.Append(nil, 'C', "Ss", end)), uint64(2))
	f.Fuzz(func(t *testing.T, data []byte, schedule uint64) {
		w := newLoneGuest(rand.New(rand.NewPCG(schedule, 0)).IntN)
		w.toSession = data
		w.run()
		w.session.ClientEnded()
		if w.run(); !w.finished || w.session.backend != nil {
			t.Fatalf("finished %v, backend %v", w.finished, w.session.backend != nil)
		}
	})
}

// Whatever a backend sends, the session ends once both sides have hung up.
func FuzzBackendBytes(f *testing.F) {
	ready := wire.Append(nil, 'Z', "I")
	f.Add(slices.Concat(wire.Append(nil, 'C', "LISTEN", end), notification{100, "x", ""}.frame(nil), wire.Append(nil, 'S', "a", end, "b", end), ready,
		wire.Append(nil, 'D', "\x00\x01\x00\x00\x00\x010"), wire.Append(nil, 'D', "\x00\x01\x00\x00\x00\x01r"), ready), uint8(0))
	f.Add(slices.Concat(wire.Append(nil, '1'), wire.Append(nil, 't', zero), wire.Append(nil, 'T', zero), wire.Append(nil, 'E', "C26000", end, end), ready), uint8(1))
	requests := [][]byte{
		query("LISTEN x; SET a = 1; SELECT pg_advisory_lock(1)"),
		slices.Concat(wire.Append(nil, 'P', "s", end, "SELECT 1", end, zero), wire.Append(nil, 'B', end, "s", end), extended("COPY t FROM STDIN"), syncMessage),
	}
	f.Fuzz(func(t *testing.T, data []byte, request uint8) {
		w := newLoneGuest(first)
		w.toSession = slices.Concat(query("LISTEN x"), query("BEGIN"))
		w.run()
		s := w.session
		s.FromClient(requests[int(request)%len(requests)])
		for piece := range slices.Chunk(data, 7) {
			if s.backend != nil {
				s.FromBackend(piece)
			}
		}
		s.BackendEnded(os.ErrClosed)
		s.ClientEnded()
		if w.run(); !w.finished {
			t.Fatal("the session has not finished")
		}
	})
}

func TestARefusedBindIsNotRemembered(t *testing.T) {
	w := newLoneGuest(first)
	w.toSession = slices.Concat(query("BEGIN"), wire.Append(nil, 'P', "s", end, "LISTEN x", end, zero), syncMessage)
	w.run()
	s := w.session
	for i := range 200_000 {
		s.FromClient(append(wire.Append(nil, 'B', fmt.Sprint("p", i), end, "s", end, zero, zero, zero), syncMessage...))
		s.FromBackend(wire.Append(wire.Append(nil, 'E', "SERROR", end, "C08P01", end, end), 'Z', "T"))
		s.Out.Reset()
		s.backend.Out.Reset()
	}
	if count := s.client.Statements.Portals(); count > 0 || s.phase != relaying {
		t.Errorf("%d portals are remembered in phase %d", count, s.phase)
	}
}

func TestACancelThatHitsAGuardEndsTheQuery(t *testing.T) {
	w := newWorld(first, &catalog.Reader{})
	g := w.logIn(map[string]string{"work_mem": "9MB"})
	w.open(&w.slots[0]) // which lacks the setting
	g.session.FromClient(query("SELECT 1"))
	g.write()
	b := g.session.Cancel()
	g.slot.process.cancel()
	g.session.Cancelled(b, true) // before the error has come
	w.run()
	if got := transcript(g.toClient, g.id); !slices.Equal(got, []string{"E 57014", "Z I"}) {
		t.Errorf("%q", got)
	}
}
