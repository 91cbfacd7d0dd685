package pool

import (
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

func TestIdleBackendsGoByPreference(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 3})
	u := newUser(t, p)
	last, tagged, recent := u.ask(Want{}).get(), take(t, p), take(t, p)
	release(p, last, "other")
	release(p, tagged, "mine")
	release(p, recent, nil)
	for i, want := range []*Backend{last, tagged, recent} {
		if u.ask(Want{Last: true, Tag: "mine"}).get() != want {
			t.Fatalf("choice %d is the wrong backend", i)
		}
	}
	release(p, last, nil)
	release(p, tagged, "mine")
	if u.ask(Want{}).get() != tagged {
		t.Error("without a preference it is not the most recently used")
	}
}

func TestAFreeBackendPrefersItsWaiter(t *testing.T) {
	for name, want := range map[string]Want{"last": {Last: true}, "tag": {Tag: "mine"}} {
		t.Run(name, func(t *testing.T) {
			p := newServer(t).pool("db", "role", Settings{Size: 1})
			fond := newUser(t, p)
			release(p, fond.ask(Want{}).get(), nil)
			b := take(t, p)
			first := newUser(t, p).ask(Want{Last: true, Tag: "another"})
			fond.ask(want)
			release(p, b, "mine")
			if fond.get(); !first.waits() {
				t.Fatal("both were served")
			}
			// The first came to an empty queue, so it is overtaken only once.
			fond.ask(want)
			release(p, b, "mine")
			if first.get(); !fond.waits() {
				t.Fatal("both were served")
			}
		})
	}
}

// Time is counted in releases. A client that finds n waiting would be served at release n+1.
func TestNoWaitIsMoreThanTwiceTheFairOne(t *testing.T) {
	for _, clients := range []int{10, 16, 40, 1000} {
		p, random := newServer(t).pool("db", "role", Settings{Size: 8}), rand.New(rand.NewPCG(1, 2))
		type player struct {
			*user
			backend     *Backend
			tag         any
			asked, fair int
		}
		var holding []*player
		players, overtaken := map[*Client]*player{}, 0
		for i := range clients {
			u := &player{user: newUser(t, p), tag: random.IntN(3) * random.IntN(9), fair: i - 7}
			players[&u.Client] = u
			if u.ask(Want{Last: true, Tag: u.tag}); i < 8 {
				u.backend, holding = u.get(), append(holding, u)
			}
		}
		for now := 1; now <= 20_000; now++ {
			i, g := random.IntN(8), Grants{}
			done := holding[i]
			p.Release(done.backend, &stranger, done.tag, &g)
			next := players[g.first.client]
			if next.backend, holding[i] = g.first.backend, next; now-next.asked > 2*next.fair {
				t.Fatalf("of %d clients one waited for %d releases in place of %d", clients, now-next.asked, next.fair)
			} else if now-next.asked > next.fair {
				overtaken++
			}
			done.ask(Want{Last: true, Tag: done.tag})
			done.asked, done.fair = now, p.Stats().Waiting
		}
		if overtaken == 0 {
			t.Errorf("among %d clients no preference had an effect", clients)
		}
	}
}

func TestTheHotPathAllocatesNothing(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 1})
	first, second, want := newUser(t, p), newUser(t, p), Want{Last: true, Tag: new(int)}
	release(p, take(t, p), nil)
	if allocations := testing.AllocsPerRun(100, func() {
		b := (<-first.ask(want).granted).backend
		second.ask(want)
		release(p, b, want.Tag)
		release(p, (<-second.granted).backend, want.Tag)
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestAFreshBackendIsOpenedForItsClient(t *testing.T) {
	s := newServer(t)
	p := s.pool("db", "role", Settings{Size: 1})
	fresh := func(u *user) *Backend {
		b := u.get()
		if b.Conn.(*conn).demander != u {
			t.Fatal("the backend was not opened for this client")
		}
		return b
	}
	release(p, fresh(newUser(t, p).ask(Want{Fresh: true})), nil) // the pool was empty
	b := fresh(newUser(t, p).ask(Want{Fresh: true}))             // it had an idle one
	queued := newUser(t, p).ask(Want{Fresh: true})
	release(p, b, nil)
	release(p, fresh(queued), nil)
	if _, peak, opened := s.counts(); peak != 1 || opened != 3 {
		t.Errorf("%d backends were opened, %d at a time", opened, peak)
	}

	refusal := errors.New("the trigger says no")
	s.refuseWith(func(int) error { return refusal })
	if _, err := newUser(t, p).ask(Want{Fresh: true}).answer(); !errors.Is(err, refusal) {
		t.Errorf("got %v", err)
	}
}

func TestWaitsEnd(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 1})
	b := take(t, p)
	leaving, staying := newUser(t, p).ask(Want{}), newUser(t, p).ask(Want{})
	if !p.Withdraw(&leaving.Client) || p.Withdraw(&leaving.Client) {
		t.Error("a client can be withdrawn once")
	}
	p.Configure(Settings{Size: 1, WaitTimeout: time.Millisecond})
	if _, err := staying.answer(); !errors.Is(err, errWaited) {
		t.Errorf("got %v", err)
	}
	if release(p, b, nil); len(leaving.granted) > 0 {
		t.Error("a client that had withdrawn got an answer")
	}
}

func TestBackendsThatMustGoAreNotUsedAgain(t *testing.T) {
	for name, spoil := range map[string]func(*Pool, *Backend){
		"retired": func(p *Pool, _ *Backend) { p.Retire() },
		"spoilt":  func(p *Pool, b *Backend) { p.Spoil(b) },
		"paused":  func(p *Pool, _ *Backend) { p.Pause(true) },
		"too old": func(p *Pool, _ *Backend) { p.Leave(); p.Configure(Settings{Size: 1, IdleTimeout: time.Hour}) },
	} {
		t.Run(name, func(t *testing.T) {
			for _, idle := range []bool{true, false} {
				s := newServer(t)
				p := s.pool("db", "role", Settings{Size: 1})
				b := take(t, p)
				if idle {
					release(p, b, nil)
				}
				if spoil(p, b); !idle {
					release(p, b, nil)
				}
				if p.Stats().Idle != 0 {
					t.Error("it is idle")
				}
				s.awaitOpen(0)
			}
		})
	}
}

func TestPauseHoldsClientsUntilItEnds(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 2})
	b := take(t, p)
	p.Pause(true)
	u := newUser(t, p).ask(Want{})
	release(p, b, nil)
	if err := p.AwaitEmpty(t.Context()); err != nil || !u.waits() {
		t.Fatalf("the client was served, or %v", err)
	}
	p.Pause(false)
	u.get()
}

func TestMinSizeIsKeptAndTheReserveComesLate(t *testing.T) {
	s := newServer(t)
	settings := Settings{Size: 3, MinSize: 2, ReserveSize: 1, ReserveTimeout: time.Hour, WaitTimeout: 2 * time.Hour, IdleTimeout: time.Nanosecond, Lifetime: time.Hour}
	p := s.pool("db", "role", settings)
	if s.Tend(); p.Stats().Opening > 0 {
		t.Fatal("a pool without clients opens backends")
	}
	newUser(t, p)
	s.awaitOpen(2)
	held := []*Backend{take(t, p), take(t, p), take(t, p)}
	late := newUser(t, p).ask(Want{})
	if stats := p.Stats(); stats.Opening > 0 || !late.waits() {
		t.Fatalf("the reserve was used at once: %+v", stats)
	}
	settings.ReserveTimeout = 20 * time.Millisecond
	p.Configure(settings)
	held = append(held, late.get())
	if newUser(t, p).ask(Want{}); p.Stats().Opening > 0 {
		t.Fatal("the pool outgrows its reserve")
	}
	for _, b := range held {
		release(p, b, nil)
	}
	s.awaitOpen(2)
}

func TestPoolsMakeWayUnderASharedLimit(t *testing.T) {
	tooMany := func(routine string) func(int) error {
		return func(open int) error {
			if open < 2 {
				return nil
			}
			return &pgconn.PgError{Code: "53300", Routine: routine}
		}
	}
	for name, c := range map[string]struct {
		database, user string
		settings       Settings
		refuse         func(int) error
	}{
		"database":            {"db", "second", Settings{Size: 2, MaxDatabaseBackends: 2}, nil},
		"role":                {"second", "role", Settings{Size: 2, MaxRoleBackends: 2}, nil},
		"Postgres's database": {"db", "second", Settings{Size: 2}, tooMany("CheckMyDatabase")},
		"Postgres's role":     {"second", "role", Settings{Size: 2}, tooMany("InitializeSessionUserId")},
		"max_connections":     {"second", "second", Settings{Size: 2}, tooMany("InitProcess")},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			s.refuseWith(c.refuse)
			first, second := s.pool("db", "role", c.settings), s.pool(c.database, c.user, c.settings)
			idle, busy := take(t, first), take(t, first)
			release(first, idle, nil)
			take(t, second)
			waiter := newUser(t, second).ask(Want{})
			release(first, busy, nil)
			waiter.get()
			if _, peak, _ := s.counts(); peak != 2 {
				t.Errorf("%d backends at a time", peak)
			}
		})
	}
}

func TestARefusalReachesTheWaitersOfAnEmptyPool(t *testing.T) {
	for _, code := range []string{"3D000", "28P01", "53300"} {
		s := newServer(t)
		refusal := &pgconn.PgError{Code: code}
		s.refuseWith(func(int) error { return refusal })
		if _, err := newUser(t, s.pool("db", "role", Settings{Size: 2})).ask(Want{}).answer(); !errors.Is(err, refusal) {
			t.Errorf("got %v, want %s", err, code)
		}
	}
}

func TestCrowdsAreServedWithinTheLimits(t *testing.T) {
	s := newServer(t)
	var crowd sync.WaitGroup
	var pools []*Pool
	for i, role := range []string{"a", "b", "c", "d", "e"} {
		p := s.pool("db", role, Settings{Size: 3, MaxDatabaseBackends: 4})
		pools = append(pools, p)
		for j := range 4 {
			u, random := newUser(t, p), rand.New(rand.NewPCG(uint64(i), uint64(j)))
			crowd.Go(func() {
				defer p.Leave()
				for range 300 {
					switch b, err := u.ask(Want{Last: true, Tag: j, Fresh: random.IntN(20) == 0}).answer(); {
					case err != nil:
						t.Error(err)
						return
					case random.IntN(20) == 0:
						p.Discard(b)
					default:
						release(p, b, j)
					}
				}
			})
		}
	}
	crowd.Wait()
	s.Close()
	if open, peak, _ := s.counts(); open != 0 || peak > 4 {
		t.Errorf("%d are left open, and there were %d at a time", open, peak)
	}
	for _, p := range pools {
		if !p.RemoveIfUnused() {
			t.Errorf("a pool stays: %+v", p.Stats())
		}
	}
	if len(s.blocked)+len(s.named[ofDatabase])+len(s.named[ofUser]) > 0 {
		t.Error("the set remembers pools that are gone")
	}
}
