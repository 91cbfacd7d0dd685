package pool

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func newWorker(t testing.TB, p *Pool) *user {
	u := newUser(t, p)
	p.JoinLane(&u.Client)
	return u
}

func TestTheLaneServesOnlyWorkersAndOnlyBesideAFullPool(t *testing.T) {
	s := newServer(t)
	p := s.pool("db", "role", Settings{Size: 1})
	ordinary := newWorker(t, p).ask(Want{}).get()
	waiter := newUser(t, p).ask(Want{})
	first, second := newWorker(t, p).ask(Want{}).get(), newWorker(t, p).ask(Want{}).get()
	third, withdrawn := newWorker(t, p).ask(Want{}), newWorker(t, p).ask(Want{})
	if stats := p.Stats(); stats.Active != 1+laneSize || stats.Waiting != 3 || len(p.Conns()) != 1+laneSize {
		t.Fatalf("got %+v", stats)
	}
	if !p.Withdraw(&withdrawn.Client) {
		t.Error("a worker could not leave the lane's queue")
	}
	release(p, first, nil)
	release(p, third.get(), nil)
	release(p, second, nil)
	if !waiter.waits() {
		t.Fatal("the lane's backend went to another client")
	}
	release(p, ordinary, nil)
	release(p, waiter.get(), nil)
	if b := newWorker(t, p).ask(Want{}).get(); b != ordinary {
		t.Error("a worker took the lane although the pool had an idle backend")
	}
	if _, peak, _ := s.counts(); peak != 1+laneSize {
		t.Errorf("%d backends were open", peak)
	}
}

func TestEachLimitKeepsAPlaceForTheLane(t *testing.T) {
	const most = 8
	for name, c := range map[string]struct {
		budget   int
		settings Settings
	}{
		"budget":   {most + spare, Settings{Size: 20}},
		"database": {0, Settings{Size: 20, MaxDatabaseBackends: most}},
		"role":     {0, Settings{Size: 20, MaxRoleBackends: most}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			s.SetBudget(c.budget)
			p := s.pool("db", "role", c.settings)
			worker := newWorker(t, p)
			for range most - 1 {
				take(t, p)
			}
			waiter := newUser(t, p).ask(Want{})
			b := worker.ask(Want{}).get()
			if _, peak, _ := s.counts(); peak != most || !waiter.waits() {
				t.Fatalf("%d backends were open, or the place went to another client", peak)
			}
			p.Discard(b)
			s.awaitOpen(most - 1)
			p.LeaveLane(&worker.Client)
			waiter.get()
		})
	}
}

func TestLanesKeepAQuarterOfTheBudgetAtMost(t *testing.T) {
	s := newServer(t)
	s.SetBudget(8 + spare)
	for i := range 20 {
		newWorker(t, s.pool(fmt.Sprint(i), "role", Settings{Size: 20}))
	}
	p := s.pool("db", "role", Settings{Size: 20})
	for range 6 {
		take(t, p)
	}
	if !newUser(t, p).ask(Want{}).waits() {
		t.Error("no place was kept")
	}
}

func TestAWorkerThatComesToAFullBudgetTakesASparePlace(t *testing.T) {
	s := newServer(t)
	s.SetBudget(4 + spare)
	p := s.pool("db", "role", Settings{Size: 20})
	for range 4 {
		take(t, p)
	}
	newWorker(t, p).ask(Want{}).get()
	if !newWorker(t, p).ask(Want{}).waits() {
		t.Error("the lane took a second spare place")
	}
}

func TestAWorkerSharesThePoolWhenTheLaneCannotOpen(t *testing.T) {
	s := newServer(t)
	p := s.pool("db", "role", Settings{Size: 1})
	only := take(t, p)
	s.refuseWith(func(int) error { return &pgconn.PgError{Code: "28P01"} })
	worker := newWorker(t, p).ask(Want{})
	pgtest.Eventually(t, "the lane has failed", func() bool { return p.Stats().Opening == 0 })
	release(p, only, nil)
	if worker.get() != only {
		t.Error("the worker got another backend")
	}
}

func TestPausingAndRemovingAPoolIncludeItsLane(t *testing.T) {
	s := newServer(t)
	p := s.pool("db", "role", Settings{Size: 1})
	worker := newWorker(t, p)
	ordinary := worker.ask(Want{}).get()
	inLane := worker.ask(Want{}).get()
	p.Pause(true)
	release(p, ordinary, nil)
	s.awaitOpen(1)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	p.LeaveLane(&worker.Client)
	p.Leave()
	if p.AwaitEmpty(ended) == nil || p.RemoveIfUnused() {
		t.Fatal("the lane's backend was overlooked")
	}
	release(p, inLane, nil)
	pgtest.Eventually(t, "the pool can be removed", p.RemoveIfUnused)
	if left := len(s.budget.pools); left > 0 {
		t.Errorf("%d pools are left", left)
	}
}
