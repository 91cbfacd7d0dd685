package pool

import (
	"math/rand/v2"
	"testing"
	"time"
)

// The clock is the test's own: a release takes a time that depends on whether backends are held.
func TestHoldingGoesOnOnlyWhileItPays(t *testing.T) {
	var tr trial
	now, random := time.Unix(1, 0), rand.New(rand.NewPCG(1, 2))
	shareHeld := func(with, without time.Duration) float64 {
		held := 0
		for i := range 200_000 {
			cost := without
			if tr.released(now, true) {
				cost = with
				if i >= 100_000 {
					held++
				}
			}
			now = now.Add(cost/2 + time.Duration(random.Int64N(int64(cost))))
		}
		return float64(held) / 100_000
	}
	for _, c := range []struct {
		with, without int // µs
		least, most   float64
	}{{40, 50, 0.9, 1}, {80, 50, 0, 0.1}, {40, 50, 0.9, 1}, {900, 1000, 0, 0}} {
		share := shareHeld(time.Duration(c.with)*time.Microsecond, time.Duration(c.without)*time.Microsecond)
		if share < c.least || share > c.most {
			t.Errorf("at %d µs with holding and %d without, %.2f of the releases were held", c.with, c.without, share)
		}
	}
}

func TestAHeldBackendIsItsClientsForAMomentOnly(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 1})
	owner, other := newUser(t, p), newUser(t, p)
	b := owner.ask(Want{}).get()
	other.ask(Want{})
	holdUntil := func(end time.Time) {
		p.set.mu.Lock()
		defer p.set.mu.Unlock()
		p.trial, owner.habit.prompt = trial{began: end, holds: true}, 1
		b.since, p.idle = end, append(p.idle, b)
		p.hold(b, &owner.Client, other.since)
	}
	holdUntil(time.Now().Add(time.Hour))
	if got := owner.ask(Want{}).get(); got != b || p.Stats().Waiting != 1 {
		t.Fatal("its client has not got it back before the one that waits")
	}
	holdUntil(time.Now())
	if other.get() != b {
		t.Error("the one that waits has got another backend")
	}
}

func TestNoBackendIsHeldOnceTheQueueIsSlow(t *testing.T) {
	p := newServer(t).pool("db", "role", Settings{Size: 1})
	owner, other := newUser(t, p), newUser(t, p)
	b := owner.ask(Want{}).get()
	other.ask(Want{})
	p.set.mu.Lock()
	for waited, want := range map[time.Duration]bool{maxDelay: true, maxDelay + 1: false} {
		now := other.since.Add(waited)
		// It has paused before, and is prompt now.
		p.trial, owner.habit, b.heldFor = trial{began: now, holds: true}, habit{prompt: 1}, nil
		owner.habit.returned(now)
		p.hold(b, &owner.Client, now)
		if held := b.heldFor != nil; held != want {
			t.Errorf("after a wait of %v, held is %v", waited, held)
		}
	}
	b.heldFor = nil
	p.set.mu.Unlock()
}
