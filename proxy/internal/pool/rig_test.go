package pool

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errWaited = errors.New("waited too long")

// server stands for Postgres: it counts connections, and may refuse them.
type server struct {
	*Set
	t              testing.TB
	wantsPasswords bool

	mu                 sync.Mutex
	open, peak, opened int
	refuse             func(open int) error
}

type conn struct {
	server   *server
	demander Owner
}

func newServer(t testing.TB) *server {
	s := &server{Set: NewSet(context.Background()), t: t}
	t.Cleanup(s.Close)
	return s
}

func (s *server) Open(_ context.Context, _ *Backend, owner Owner) (Conn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refuse != nil {
		if err := s.refuse(s.open); err != nil {
			return nil, err
		}
	}
	s.open++
	s.opened++
	s.peak = max(s.peak, s.open)
	return &conn{s, owner}, nil
}

func (c *conn) Close() {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.open--
}

func (*server) Forget()            {}
func (*server) TimedOut(int) error { return errWaited }

func (s *server) KeyCheck() func(context.Context) error {
	if !s.wantsPasswords {
		return nil
	}
	return func(ctx context.Context) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.refuse == nil {
			return nil
		}
		return s.refuse(0)
	}
}

func (s *server) refuseWith(refuse func(open int) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refuse = refuse
}

func (s *server) counts() (open, peak, opened int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open, s.peak, s.opened
}

func (s *server) awaitOpen(want int) {
	s.t.Helper()
	pgtest.Eventually(s.t, "the number of backends is right", func() bool {
		s.Tend()
		open, _, _ := s.counts()
		return open == want
	})
}

// pool adds one in which a timeout of 0 is an hour.
func (s *server) pool(database, user string, settings Settings) *Pool {
	for _, timeout := range []*time.Duration{&settings.WaitTimeout, &settings.IdleTimeout, &settings.Lifetime} {
		if *timeout == 0 {
			*timeout = time.Hour
		}
	}
	return s.Add(database, user, s, settings, false)
}

type user struct {
	Client
	t       testing.TB
	pool    *Pool
	granted chan grant
}

func newUser(t testing.TB, p *Pool) *user {
	u := &user{t: t, pool: p, granted: make(chan grant, 1)}
	u.Owner = u
	p.Join()
	return u
}

func (u *user) Granted(b *Backend, err error) { u.granted <- grant{backend: b, err: err} }

func (u *user) ask(want Want) *user {
	var g Grants
	if b := u.pool.Acquire(&u.Client, want, &g); b != nil {
		u.Granted(b, nil)
	}
	g.Deliver()
	return u
}

func (u *user) answer() (*Backend, error) {
	select {
	case g := <-u.granted:
		return g.backend, g.err
	case <-time.After(pgtest.Patience):
		return nil, errors.New("no answer")
	}
}

func (u *user) get() *Backend {
	u.t.Helper()
	b, err := u.answer()
	if err != nil {
		u.t.Fatal(err)
	}
	return b
}

func (u *user) waits() bool {
	_, waiting := u.pool.Waiting(&u.Client)
	return waiting
}

func take(t testing.TB, p *Pool) *Backend {
	t.Helper()
	return newUser(t, p).ask(Want{}).get()
}

// stranger never comes back, so no backend is held for it.
var stranger Client

func release(p *Pool, b *Backend, tag any) {
	var g Grants
	p.Release(b, &stranger, tag, &g)
	g.Deliver()
}
