package session

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/wire"
)

func TestMain(m *testing.M) {
	// The same runs every time, unless the command line asks for others.
	if flag.Set("rapid.seed", "1") != nil || flag.Set("rapid.checks", "600") != nil || flag.Set("rapid.nofailfile", "true") != nil {
		os.Exit(2)
	}
	os.Exit(m.Run())
}

const zero = "\x00\x00"

func splitFrames(data []byte) (frames [][]byte) {
	for len(data) > 0 {
		_, size := wire.Header(data)
		frames, data = append(frames, data[:size]), data[size:]
	}
	return frames
}

func query(sql string) []byte { return wire.Append(nil, 'Q', sql, end) }

func extended(sql string) []byte {
	out := wire.Append(nil, 'P', end, sql, end, zero)
	out = wire.Append(out, 'B', end, end, zero, zero, zero)
	return wire.Append(out, 'E', end, "\x00\x00\x00\x00")
}

var syncMessage = wire.Append(nil, 'S')

// transcript lists messages, with the notifications that precede each ReadyForQuery moved right in front of it.
func transcript(data []byte) (lines []string) {
	var notes []string
	for _, frame := range splitFrames(data) {
		line := fmt.Sprintf("%c %q", frame[0], frame[wire.HeaderSize:])
		switch frame[0] {
		case 'A':
			notes = append(notes, line)
		case 'Z':
			lines, notes = append(append(lines, notes...), line), nil
		default:
			lines = append(lines, line)
		}
	}
	return append(lines, notes...)
}

// Whatever the order of events and however the bytes are cut, a client sees what it would on a process of its own.
func TestSessionFollowsTheModel(t *testing.T) {
	channel, savepoint := rapid.SampledFrom([]string{"x", "y", "z"}), rapid.SampledFrom([]string{"s", "t"})
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "schedule"), 0)).IntN)
		var direct cluster
		reference, serial := direct.connect(clientID), 0
		statement := rapid.Custom(func(t *rapid.T) string {
			serial++
			name, point := channel.Draw(t, "channel"), savepoint.Draw(t, "savepoint")
			notify := fmt.Sprintf("NOTIFY %s, '%d'", name, serial)
			return rapid.SampledFrom([]string{"LISTEN " + name, notify, "BEGIN", "COMMIT", "LISTEN " + name, notify, "UNLISTEN " + name, "UNLISTEN *",
				"ROLLBACK", "SAVEPOINT " + point, "ROLLBACK TO " + point, "RELEASE " + point, "FAIL", "SELECT 1"}).Draw(t, "statement")
		})
		play := func(t *rapid.T, messages []byte) {
			w.toSession, reference.in = messages, append(reference.in, messages...)
			for reference.step() {
			}
			w.run()
			if got, want := transcript(w.toClient), transcript(reference.out); !slices.Equal(got, want) {
				t.Fatalf("session: %q\nmodel:   %q", got, want)
			}
			w.toClient, reference.out = nil, nil
		}
		t.Repeat(map[string]func(*rapid.T){
			"query": func(t *rapid.T) { play(t, query(strings.Join(rapid.SliceOfN(statement, 1, 4).Draw(t, "sql"), ";"))) },
			"block": func(t *rapid.T) {
				play(t, query("DO $$BEGIN "+rapid.SampledFrom([]string{"LISTEN ", "UNLISTEN "}).Draw(t, "verb")+channel.Draw(t, "channel")+"; END$$"))
			},
			"pipeline": func(t *rapid.T) {
				var messages []byte
				for _, batch := range rapid.SliceOfN(rapid.SliceOfN(statement, 0, 3), 1, 3).Draw(t, "batches") {
					for _, sql := range batch {
						messages = append(messages, extended(sql)...)
					}
					messages = append(messages, syncMessage...)
				}
				play(t, messages)
			},
			"notify from elsewhere": func(t *rapid.T) {
				serial++
				// The sender may be a pooled backend that this client uses next, unless it holds that one now.
				n := notification{100 + uint32(1-w.held), channel.Draw(t, "channel"), fmt.Sprint(serial)}
				w.backends[1-w.held].heard = false // as when a client is forwarded there
				w.publish(n)
				if direct.publish(n); reference.status == 'I' {
					reference.deliver()
				}
				if rapid.Bool().Draw(t, "arrives before the next message") {
					play(t, nil)
				}
			},
			"": func(t *rapid.T) {
				if len(w.faults) > 0 || w.reason != "" || (w.session.backend != nil) != (reference.status != 'I') {
					t.Fatalf("faults %q, reason %q, backend %v in status %c", w.faults, w.reason, w.session.backend != nil, reference.status)
				}
			},
		})
		w.session.ClientEnded()
		if w.run(); !w.finished || len(w.faults) > 0 {
			t.Fatalf("finished %v, faults %q", w.finished, w.faults)
		}
	})
}

func first(int) int { return 0 }

func TestALossClosesOrWarns(t *testing.T) {
	for _, warn := range []bool{false, true} {
		for _, sql := range []string{"SELECT 1", "BEGIN"} {
			w := newWorld(first)
			w.session.config.WarnOnLoss = warn
			w.toSession = append(query("LISTEN x"), query(sql)...)
			w.run()
			w.feed.loss = wire.Errorf("54000", "lost")
			w.session.Advance()
			w.toSession = query("COMMIT")
			w.run()
			severity := map[bool]string{false: "SFATAL", true: "SWARNING"}[warn]
			if bytes.Count(w.toClient, []byte(severity)) != 1 || w.finished == warn {
				t.Errorf("warn %v after %s: finished %v, %q", warn, sql, w.finished, transcript(w.toClient))
			}
		}
	}
}

func TestOnlyAClientThatDiesWithItsBackendIsWarnedOfACrash(t *testing.T) {
	for _, code := range []string{"57P01", "57P02"} {
		warning := wire.Append(nil, 'N', "SWARNING", end, "VWARNING", end, "C", code, end, "Mterminating connection", end, end)
		w := newWorld(first)
		w.toSession = query("SELECT 1")
		w.run()
		s := w.session
		s.FromClient(query("SELECT 1"))
		s.backend.Out.Reset()
		s.FromBackend(append(wire.Append(wire.Append(nil, 'C', "SELECT 0", end), 'Z', "I"), warning...))
		w.run()
		if !w.finished || !bytes.Contains(w.toClient, warning) || !bytes.Contains(w.toClient, []byte("SFATAL")) {
			t.Errorf("%s behind a query: finished %v, %q", code, w.finished, transcript(w.toClient))
		}

		w = newWorld(first)
		w.session.attach(w.take())
		w.session.FromBackend(warning)
		w.toSession = query("SELECT 1")
		w.run()
		if w.finished || bytes.Contains(w.toClient, warning) || !bytes.Contains(w.toClient, []byte("SELECT")) {
			t.Errorf("%s ahead of a query: finished %v, %q", code, w.finished, transcript(w.toClient))
		}
	}
}

// instantHost has a backend at once and allocates nothing.
type instantHost struct{ *world }

func (h instantHost) Acquire(Want) *Backend { return h.backends[0] }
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
		w := newWorld(first)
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
				t.Fatalf("%s: %q", mode, transcript(s.Out.Bytes()))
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
		w := newWorld(rand.New(rand.NewPCG(schedule, 0)).IntN)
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
		w := newWorld(first)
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
	w := newWorld(first)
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
