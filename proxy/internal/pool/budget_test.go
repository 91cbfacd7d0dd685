package pool

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestReservedConnectionsComeBeforeBackends(t *testing.T) {
	s := newServer(t)
	s.SetBudget(2 + spare)
	p := s.pool("db", "role", Settings{Size: 10})
	first, second := take(t, p), take(t, p)
	waiter := newUser(t, p).ask(Want{})
	if stats := p.Stats(); stats.Opening > 0 || stats.BlockedBy != "max_server_connections" {
		t.Fatalf("the pool takes the spare connections: %+v", stats)
	}
	var releases []func()
	reserve := func(ctx context.Context) error {
		release, err := s.Reserve(ctx)
		if err == nil {
			releases = append(releases, release)
		}
		return err
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := errors.Join(reserve(ended), reserve(ended)); err != nil || reserve(ended) == nil {
		t.Fatalf("there is not room for exactly two: %v", err)
	}
	select {
	case <-s.Shortage():
	default:
		t.Error("no shortage was signalled")
	}
	first.opened = first.opened.Add(-turn) // it has had its turn
	release(p, first, nil)
	patient, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	if err := reserve(patient); err != nil || !waiter.waits() {
		t.Fatalf("the backend went to the waiter, or %v", err)
	}
	for _, release := range releases {
		release()
		release() // counts once
	}
	waiter.get()
	release(p, second, nil)
	if pooled, reserved := s.Usage(); pooled != 2 || reserved != 0 {
		t.Errorf("%d pooled and %d reserved", pooled, reserved)
	}
	s.MakeRoom()
	if open, _, _ := s.counts(); open != 1 {
		t.Errorf("%d are open after one was to make room", open)
	}
}

func TestClientsWaitWhilePostgresIsAway(t *testing.T) {
	for _, code := range []string{"08006", "57P03"} {
		s := newServer(t)
		s.refuseWith(func(int) error { return &pgconn.PgError{Code: code} })
		p := s.pool("db", "role", Settings{Size: 2})
		u := newUser(t, p).ask(Want{})
		pgtest.Eventually(t, "an attempt has failed", func() bool { return p.Stats().Failure != nil })
		s.refuseWith(nil)
		u.get()
	}
}

func TestTheLastBackendOutlivesItsKey(t *testing.T) {
	s := newServer(t)
	s.wantsPasswords = true
	p := s.pool("db", "role", Settings{Size: 2, Lifetime: time.Nanosecond, IdleTimeout: time.Nanosecond})
	b := take(t, p)
	s.refuseWith(func(int) error { return &pgconn.PgError{Code: "28P01"} })
	release(p, b, nil)
	pgtest.Eventually(t, "the key has been tried", func() bool { return p.Stats().Failure != nil })
	if s.Tend(); take(t, p) != b {
		t.Fatal("it is another backend")
	}
	waiter := newUser(t, p).ask(Want{})
	release(p, b, nil)
	release(p, waiter.get(), nil)

	s.refuseWith(nil)
	p.Retry()
	pgtest.Eventually(t, "the old backend is replaced", func() bool {
		s.Tend()
		conns := p.Conns()
		return len(conns) == 1 && conns[0] != b.Conn
	})
}

func TestALateRefusalOfTheOldKeyIsNotHeldAgainstTheNew(t *testing.T) {
	s := newServer(t)
	asked, answer := make(chan struct{}), make(chan struct{})
	s.refuseWith(func(int) error {
		close(asked)
		<-answer
		s.refuse = nil
		return &pgconn.PgError{Code: "28P01"}
	})
	p := s.pool("db", "role", Settings{Size: 1})
	u := newUser(t, p).ask(Want{})
	<-asked
	p.Retry()
	close(answer)
	u.get()
}

func TestClientsWithAPasswordKeepOneBackend(t *testing.T) {
	s := newServer(t)
	s.wantsPasswords = true
	s.SetBudget(2 + spare)
	settings := Settings{Size: 2, Lifetime: time.Nanosecond, IdleTimeout: time.Nanosecond}
	p, other := s.pool("db", "role", settings), s.pool("other", "role", settings)
	wantOpened := func(want int, otherwise string) {
		t.Helper()
		for range 2 {
			s.Tend()
			s.background.Wait()
		}
		if _, _, opened := s.counts(); opened != want {
			t.Fatalf("%d backends were opened: %s", opened, otherwise)
		}
	}
	p.Join()
	wantOpened(1, "there is none, or it is replaced though nobody has used it")
	other.Join()
	wantOpened(1, "idle pools take more than half of the budget")
	other.Leave()

	p.Retire()
	wantOpened(2, "it is not replaced")
	p.Spoil(p.idle[0])
	wantOpened(2, "one that was terminated is replaced, which would get in the way of DROP DATABASE")
	p.Discard(take(t, p))
	wantOpened(3, "one that was lost in use is replaced")
	b := take(t, p)
	p.Retire()
	release(p, b, nil)
	p.Leave()
	p.Leave()
	wantOpened(5, "a query does not bring it back")

	s.refuseWith(func(int) error { return &pgconn.PgError{Code: "3D000"} })
	p.Retire()
	s.background.Wait()
	s.refuseWith(nil)
	p.Pause(false) // ends the rest after the refusal
	wantOpened(5, "it tries again though nobody waits")
	release(p, take(t, p), nil)
	p.Leave()
	p.Leave()
	s.awaitOpen(0)
}

func TestBusyPoolsTakeTurnsWithoutChurn(t *testing.T) {
	s := newServer(t)
	s.SetBudget(2 + spare)
	began, served := time.Now(), [3]atomic.Int64{}
	allServed := func() bool { return min(served[0].Load(), served[1].Load(), served[2].Load()) > 1000 }
	var crowd sync.WaitGroup
	for i := range served {
		p := s.pool(fmt.Sprint(i), "role", Settings{Size: 2})
		for range 2 {
			u := newUser(t, p)
			crowd.Go(func() {
				for ; !allServed(); served[i].Add(1) {
					b, err := u.ask(Want{}).answer()
					if err != nil {
						t.Error(err)
						return
					}
					release(p, b, nil)
				}
			})
		}
	}
	crowd.Wait()
	if _, _, opened := s.counts(); opened > 2*(2+int(time.Since(began)/grace)) {
		t.Errorf("%d backends were opened in %v", opened, time.Since(began))
	}
}

func TestATurnIsCutShortOnlyForALongWait(t *testing.T) {
	s := newServer(t)
	s.SetBudget(1 + spare)
	busy, other := s.pool("a", "role", Settings{Size: 1}), s.pool("b", "role", Settings{Size: 1})
	b := take(t, busy)
	waiter := newUser(t, other).ask(Want{})
	for _, c := range []struct {
		age, waited, timeout time.Duration
		want                 bool
	}{
		{turn, starvation, time.Hour, true}, {turn, starvation / 2, time.Hour, false}, {starvation, turn, time.Hour, false},
		{starvation, longWait, time.Hour, true}, {starvation, turn, 4 * turn, true}, {starvation / 2, longWait, time.Hour, false},
	} {
		s.Set.mu.Lock()
		other.settings.WaitTimeout = c.timeout
		if got := busy.owesAnother(waiter.since.Add(c.waited), c.age); got != c.want {
			t.Errorf("%+v", c)
		}
		s.Set.mu.Unlock()
	}
	release(busy, b, nil)
	release(other, waiter.get(), nil)
}
