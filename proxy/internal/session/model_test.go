package session

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
)

func TestMain(m *testing.M) {
	// The same runs every time, unless the command line asks for others.
	if flag.Set("rapid.seed", "1") != nil || flag.Set("rapid.checks", "150") != nil || flag.Set("rapid.nofailfile", "true") != nil {
		os.Exit(2)
	}
	os.Exit(m.Run())
}

// expectedEvents must each happen in every run, so that the model cannot pass by no longer getting there.
var expectedEvents = []string{
	"a backend changes client", "both clients send at once", "a notification arrives",
	"settings are applied", "settings are read back", "the proxy answers SET",
	"a named statement runs on another backend", "both clients have a statement of one name",
	"a cancel reaches Postgres", "a cancel is not confirmed", "a cancel ends the wait for a backend",
	"a client outlives its backend", "a client dies with its backend",
}

// Whatever the order of events and however the bytes are cut, each of two clients sees what it would on a process of its own.
func TestSessionFollowsTheModel(t *testing.T) {
	complete := catalog.View{State: catalog.Complete, Edition: 1}
	answersResets := []string{"the proxy answers RESET", "the proxy answers DISCARD"}
	const marks = "a function sets something unseen"
	for name, run := range map[string]struct {
		strict bool
		view   catalog.View
		events []string
	}{
		"strict":          {true, complete, append([]string{marks}, answersResets...)},
		"standard":        {false, complete, answersResets},
		"standard unsure": {false, catalog.View{}, []string{marks}},
	} {
		t.Run(name, func(t *testing.T) {
			happened := map[string]int{}
			rapid.Check(t, func(t *rapid.T) {
				w := newWorld(rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "schedule"), 0)).IntN, catalog.Fixed(run.view))
				w.config.Pool.Strict.Store(run.strict)
				w.happened = happened
				m := &model{world: w, marks: slices.Contains(run.events, marks)}
				m.check(t)
				if state := w.config.Catalog.Peek().State; state != run.view.State {
					t.Fatalf("the catalog's state has become %d", state)
				}
			})
			for _, event := range slices.Concat(expectedEvents, run.events) {
				if happened[event] == 0 {
					t.Errorf("it never happened that %s", event)
				}
			}
			t.Log(happened)
		})
	}
}

// model has two clients of a world, and for each a process of its own.
type model struct {
	*world
	direct  cluster
	clients [2]*twin
	serial  int
	// marks allows a function whose effect is not in the catalog. The standard isolation trusts one that is complete.
	marks bool
}

type twin struct {
	*guest
	name      string
	startup   map[string]string
	reference *process
}

func (m *model) connect(c *twin) {
	if c.reference != nil {
		c.reference.die(false)
	}
	c.guest = m.logIn(c.startup)
	c.reference = m.direct.connect(c.id, c.startup)
}

func (m *model) check(t *rapid.T) {
	m.clients = [2]*twin{{name: "a"}, {name: "b", startup: map[string]string{"application_name": "b", "work_mem": "9MB"}}}
	for _, c := range m.clients {
		m.connect(c)
	}
	t.Repeat(map[string]func(*rapid.T){
		"query": m.query, "lone query": m.loneQuery, "setting": m.setting, "pipeline": m.pipeline, "named": m.named, "both": m.both,
		"notify from elsewhere": m.notifyFromElsewhere, "cancel": m.cancel, "lose a backend": m.loseBackend, "": m.invariants,
	})
	for _, c := range m.clients {
		c.session.ClientEnded()
		m.run()
		if !c.finished || len(m.faults) > 0 {
			t.Fatalf("%s: finished %v, faults %q", c.name, c.finished, m.faults)
		}
	}
}

func (m *model) invariants(t *rapid.T) {
	for _, c := range m.clients {
		holds := c.session.Backend() != nil
		if len(m.faults) > 0 || c.reason != "" || holds != (c.reference.status != 'I') {
			t.Fatalf("%s: faults %q, reason %q, backend %v in status %c", c.name, m.faults, c.reason, holds, c.reference.status)
		}
	}
}

func (m *model) anyClient(t *rapid.T) *twin { return m.clients[rapid.IntRange(0, 1).Draw(t, "client")] }

// send gives messages to a client's session, and has its own process run them.
func (m *model) send(t *rapid.T, c *twin, messages []byte) {
	t.Logf("%s sends %q", c.name, messages)
	c.toSession, c.reference.in = messages, messages
	for c.reference.canStep() {
		c.reference.step()
	}
	m.deliverDirectly()
}

func (m *model) deliverDirectly() {
	for _, c := range m.clients {
		if c.reference.status == 'I' {
			c.reference.deliver()
		}
	}
}

// compare runs the world, and checks what each client has got since the last time.
func (m *model) compare(t *rapid.T) {
	m.run()
	for _, c := range m.clients {
		got, want := transcript(c.toClient, c.id), transcript(c.reference.out, c.id)
		if !slices.Equal(got, want) {
			t.Fatalf("%s\nsession: %q\nmodel:   %q", c.name, got, want)
		}
		m.note("a notification arrives", slices.ContainsFunc(got, isNotification))
		m.note("settings are applied", c.session.Counts.SettingsApplied > 0)
		m.note("settings are read back", c.session.Counts.ReadBacks > 0)
		c.toClient, c.reference.out = nil, nil
	}
}

func isNotification(line string) bool { return strings.HasPrefix(line, "A ") }

func (m *model) note(event string, happened bool) {
	if happened {
		m.happened[event]++
	}
}

func (m *model) play(t *rapid.T, c *twin, messages []byte) {
	c.session.Counts = Counts{}
	m.send(t, c, messages)
	m.compare(t)
}

func (m *model) query(t *rapid.T) {
	c := m.anyClient(t)
	sql := strings.Join(rapid.SliceOfN(m.statement(c), 1, 4).Draw(t, "sql"), ";")
	if c.reference.status == 'E' && strings.Contains(sql, ";EXECUTE") {
		t.Skip("docs/guarantees.md lists EXECUTE after the end of a failed transaction, in one query, as a difference")
	}
	m.play(t, c, query(sql))
}

// loneQuery sends one of the statements that are not combined with others.
func (m *model) loneQuery(t *rapid.T) {
	c, channel := m.anyClient(t), oneOf(t, "x", "y", "z")
	sql := oneOf(t, "DO $$BEGIN LISTEN "+channel+"; END$$", "DO $$BEGIN UNLISTEN "+channel+"; END$$", "DISCARD ALL", "ROLLBACK", "COMMIT")
	m.play(t, c, query(sql))
	m.note("the proxy answers DISCARD", sql == "DISCARD ALL" && c.session.Counts.Answered > 0)
}

// setting changes one, and has both clients look at theirs.
func (m *model) setting(t *rapid.T) {
	c := m.anyClient(t)
	sql := m.setSQL(t, c)
	m.play(t, c, query(sql))
	m.note("the proxy answers "+strings.Fields(sql)[0], c.session.Counts.Answered > 0)
	for _, c := range m.clients {
		m.play(t, c, query(m.probeSQL(c)))
	}
}

func (m *model) pipeline(t *rapid.T) {
	c := m.anyClient(t)
	m.play(t, c, m.batches(t, c, m.statement(c)))
}

// named prepares a statement, unless the name is taken, and runs it in a later transaction.
func (m *model) named(t *rapid.T) {
	c, name := m.anyClient(t), statementName(t)
	m.play(t, c, append(parse(name, m.preparableSQL(t, c)), syncMessage...))
	first := c.lastProcess
	m.play(t, c, append(bindAndExecute(name), syncMessage...))
	exists := func(c *twin) bool { return c.reference.statements[name] != "" }
	m.note("a named statement runs on another backend", exists(c) && c.lastProcess != first)
	m.note("both clients have a statement of one name", exists(m.clients[0]) && exists(m.clients[1]))
}

// both has the clients send at once. Neither notifies, since the order of their commits would then show.
func (m *model) both(t *rapid.T) {
	for _, c := range m.clients {
		silent := m.statement(c).Filter(func(sql string) bool { return sql != "COMMIT" && !strings.HasPrefix(sql, "NOTIFY") })
		m.send(t, c, m.batches(t, c, silent))
	}
	m.compare(t)
	m.happened["both clients send at once"]++
}

func (m *model) notifyFromElsewhere(t *rapid.T) {
	m.serial++
	n := notification{99, oneOf(t, "x", "y", "z"), fmt.Sprint(m.serial)}
	// The sender may be a pooled backend that one of the clients uses next.
	if s := &m.slots[m.choose(2)]; s.holder == nil {
		n.sender = s.process.id
		s.backend.heard = false // as when a client is forwarded there
	}
	m.publish(n)
	m.direct.publish(n)
	m.deliverDirectly()
	if rapid.Bool().Draw(t, "arrives before the next message") {
		m.compare(t)
	}
}

// cancel ends a query of one client at any moment, while the other runs one that must not be hit.
func (m *model) cancel(t *rapid.T) {
	at := rapid.IntRange(0, 1).Draw(t, "client")
	c, bystander := m.clients[at], m.clients[1-at]
	if c.reference.status == 'E' {
		t.Skip("the query would fail by itself")
	}
	m.sleeps, c.impatient = true, true
	m.send(t, c, query(sleepSQL))
	m.send(t, bystander, query(m.probeSQL(bystander)))
	m.compare(t)
	m.sleeps = false
}

// loseBackend ends a process at any moment of a query. A client may die with it, but only if it has held it.
func (m *model) loseBackend(t *rapid.T) {
	victim, c := m.slots[rapid.IntRange(0, 1).Draw(t, "backend")].process, m.anyClient(t)
	m.victim = victim
	m.send(t, c, query(m.probeSQL(c)))
	m.run()
	for i := range m.slots {
		if s := &m.slots[i]; s.process.dead && s.holder == nil {
			m.open(s)
		}
	}
	for _, c := range m.clients {
		if c.reason == "" {
			continue
		}
		got := slices.DeleteFunc(transcript(c.toClient, c.id), isNotification)
		want := slices.DeleteFunc(transcript(c.reference.out, c.id), isNotification)
		last := len(got) - 1
		told := last >= 0 && (got[last] == "FATAL 57P01" || got[last] == "FATAL 08006")
		if !told || !c.finished || c.lastProcess != victim || last > len(want) || !slices.Equal(got[:last], want[:last]) {
			t.Fatalf("%s: reason %q, finished %v\nsession: %q\nmodel:   %q", c.name, c.reason, c.finished, got, want)
		}
		m.happened["a client dies with its backend"]++
		c.reference.out = nil
		m.connect(c)
	}
	m.compare(t)
}
