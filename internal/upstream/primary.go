package upstream

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

const (
	// askAgainEvery is how often a search asks all hosts anew while one has not answered.
	askAgainEvery = 1500 * time.Millisecond
	// headStart is how long a search waits for a host that it would prefer to one that is suitable.
	headStart = 2 * time.Second
)

// search is the outcome of one look for the primary.
type search struct {
	err     error
	began   time.Time
	standby bool // what was found is one
}

func (t *target) primaryFirst() []*host {
	primary := t.primary.Load()
	others := slices.DeleteFunc(slices.Clone(t.hosts), func(h *host) bool { return h == primary })
	return append([]*host{primary}, others...)
}

// choosy reports whether some servers will not do: there are several hosts, or target_session_attrs.
func (t *target) choosy() bool { return t.config.ValidateConnect != nil }

// onPrimary calls connect for the primary, and again if that has to be looked for, or has moved meanwhile.
func (s *Server) onPrimary(ctx context.Context, connect func(*target, *host) error) error {
	generation := s.Generation()
	err := s.target.Load().onPrimary(ctx, connect, s.nudge)
	if hostFailed(err) && s.Generation() != generation {
		return s.target.Load().onPrimary(ctx, connect, s.nudge)
	}
	return err
}

func (t *target) onPrimary(ctx context.Context, connect func(*target, *host) error, moved func()) error {
	before := t.primary.Load()
	if !t.choosy() {
		return connect(t, before)
	}
	last := t.searched.Load()
	if last != nil && last.err == nil {
		if err := connect(t, before); !hostFailed(err) || ctx.Err() != nil {
			return err
		}
	}
	if err := t.findPrimary(ctx, last); err != nil {
		return err
	}
	found := t.primary.Load()
	if found != before {
		moved()
	}
	return connect(t, found)
}

// hostFailed tells a host that is down, stopping or a standby from one that refuses this login.
func hostFailed(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && (refusal.Code == "08006" || strings.HasPrefix(refusal.Code, "57P"))
}

// findPrimary searches, unless a search has ended since the caller saw stale:
// a crowd that meets the same failure shares one search. One that failed counts
// only if it began after the call, or it may have missed a promotion.
func (t *target) findPrimary(ctx context.Context, stale *search) error {
	called := time.Now()
	select {
	case t.searching <- struct{}{}:
		defer func() { <-t.searching }()
	case <-ctx.Done():
		return t.primary.Load().explain(ctx.Err())
	}
	if last := t.searched.Load(); last != stale && last != nil && (last.err == nil || last.began.After(called)) {
		return last.err
	}
	outcome := &search{began: time.Now()}
	if outcome.standby, outcome.err = t.search(ctx); outcome.err == nil || ctx.Err() == nil {
		t.searched.Store(outcome)
	}
	return outcome.err
}

// answer is what a host has told a search.
type answer struct {
	host     int // its rank
	err      error
	standby  bool
	fallback bool // it will do only if no other does, under prefer-standby
}

// search asks all hosts at once, and goes on asking while one hangs. If two are
// suitable, the one in use wins, then the first in the DSN.
func (t *target) search(ctx context.Context) (standby bool, err error) {
	var probes sync.WaitGroup
	defer probes.Wait()
	asking, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()

	hosts, heard := t.primaryFirst(), make(chan answer)
	askAll := func() {
		for rank, h := range hosts {
			probes.Go(func() {
				select {
				case heard <- t.ask(asking, h, rank):
				case <-asking.Done():
				}
			})
		}
	}
	again, patience := time.NewTicker(askAgainEvery), time.After(headStart)
	defer again.Stop()
	answers := make([]*answer, len(hosts))
	for askAll(); ; {
		select {
		case a := <-heard:
			if known := answers[a.host]; known == nil || known.err != nil {
				answers[a.host] = &a
			}
		case <-again.C:
			askAll()
		case <-patience:
			patience = nil
		case <-ctx.Done():
			return false, hosts[0].explain(ctx.Err())
		}
		if chosen := choose(answers, patience != nil); chosen != nil {
			t.primary.Store(hosts[chosen.host])
			t.first.CompareAndSwap(nil, hosts[chosen.host])
			return chosen.standby, nil
		}
		if !slices.ContainsFunc(answers, func(a *answer) bool { return a == nil }) {
			return false, noneSuitable(hosts, answers)
		}
	}
}

func (t *target) ask(ctx context.Context, h *host, rank int) answer {
	conn, err := t.connectPlain(ctx, h)
	if err != nil {
		return answer{host: rank, err: err}
	}
	defer closeService(conn)
	ctx, cancel := context.WithTimeout(ctx, t.config.ConnectTimeout)
	defer cancel()
	return answer{host: rank, standby: conn.ParameterStatus("in_hot_standby") == "on", fallback: t.choosy() && t.config.ValidateConnect(ctx, conn) != nil}
}

// choose returns the best answer, or nil. While patient, it passes over no host that has yet to answer.
func choose(answers []*answer, patient bool) (chosen *answer) {
	for _, a := range answers {
		switch {
		case a == nil && patient:
			return nil
		case a == nil || a.err != nil:
		case !a.fallback:
			return a
		case chosen == nil:
			chosen = a
		}
	}
	return chosen
}

func noneSuitable(hosts []*host, answers []*answer) error {
	if len(hosts) == 1 || !slices.ContainsFunc(answers, func(a *answer) bool { return hostFailed(a.err) }) {
		return answers[0].err // it needs no list, or is the service role's own
	}
	var reasons []string
	var causes []error
	for rank, a := range answers {
		causes = append(causes, a.err)
		reason := a.err.Error()
		if failure, ours := errors.AsType[*unavailable](a.err); ours {
			reason = lastCause(failure.cause)
		}
		reasons = append(reasons, hosts[rank].address+": "+reason)
	}
	return &unavailable{wire.Errorf("08006", "could not find the Postgres primary: %s", strings.Join(reasons, "; ")), errors.Join(causes...)}
}

func closeService(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed whatever happens
}
