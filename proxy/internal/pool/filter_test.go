package pool

import (
	"slices"
	"testing"
)

// refusing is a filter that accepts all but some connections.
type refusing []Conn

func (r refusing) Accepts(c Conn) bool { return !slices.Contains(r, c) }

func TestAFilterOutweighsEveryPreference(t *testing.T) {
	const fresh = -1
	for name, c := range map[string]struct {
		size    int
		want    Want
		refuses []int // of two idle backends: the client had the first last, and the second is the most recently used
		gets    int
		open    int
	}{
		"nothing refused":      {2, Want{}, nil, 1, 2},
		"the most recent":      {2, Want{}, []int{1}, 0, 2},
		"its last":             {2, Want{Last: true}, []int{0}, 1, 2},
		"the one with its tag": {2, Want{Tag: "first"}, []int{0}, 1, 2},
		"all, with room":       {3, Want{}, []int{0, 1}, fresh, 3},
		"all, in a full pool":  {2, Want{}, []int{0, 1}, fresh, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			p := s.pool("d", "u", Settings{Size: c.size})
			u := newUser(t, p)
			idle := []*Backend{u.ask(Want{}).get(), take(t, p)}
			release(p, idle[0], "first")
			release(p, idle[1], "second")
			var filter refusing
			for _, i := range c.refuses {
				filter = append(filter, idle[i].Conn)
			}
			c.want.Filter = filter
			if got := slices.Index(idle, u.ask(c.want).get()); got != c.gets {
				t.Errorf("it got backend %d, want %d", got, c.gets)
			}
			if open, peak, _ := s.counts(); open != c.open || peak > c.size {
				t.Errorf("%d are open and %d were, want %d", open, peak, c.open)
			}
		})
	}
}

func TestAWaiterNeverGetsABackendThatItsFilterRefuses(t *testing.T) {
	s := newServer(t)
	p := s.pool("d", "u", Settings{Size: 1})
	u := newUser(t, p)
	refused := u.ask(Want{}).get()
	u.ask(Want{Last: true, Filter: refusing{refused.Conn}})
	if !u.waits() {
		t.Fatal("it does not wait")
	}
	release(p, refused, nil)
	if u.get() == refused {
		t.Error("it got the backend")
	}
	if _, peak, opened := s.counts(); peak != 1 || opened != 2 {
		t.Errorf("%d were opened, %d at once", opened, peak)
	}
}
