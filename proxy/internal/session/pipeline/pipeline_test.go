package pipeline

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/pgherald/pgherald/wire"
)

func kinds(p *Pipeline[int]) (sent string) {
	for rest := p.Out.Bytes(); len(rest) > 0; {
		kind, size := wire.Header(rest)
		sent, rest = sent+string(kind), rest[size:]
	}
	return sent
}

// The model is a list of the requests' numbers and kinds.
func TestRequestsFollowTheModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var p Pipeline[int]
	var model []Request[int]
	var undone []int
	for number := range 20000 {
		switch choice := random.IntN(10); {
		case choice < 6:
			r := Request[int]{Kind: "PBESQ"[random.IntN(5)], Hidden: random.IntN(4) > 0, Note: number, Hooks: Undoing(func() { undone = append(undone, number) })}
			p.Expect(r)
			model = append(model, r)
		case len(model) == 0:
		case choice < 9:
			p.Pop()
			model = model[1:]
		default:
			var want, skipped []int
			for ; len(model) > 0 && model[0].Kind != 'S'; model = model[1:] {
				want = append(want, model[0].Note)
			}
			undone = nil
			p.Skip(func(r *Request[int]) { skipped = append(skipped, r.Note) })
			if slices.Reverse(undone); !slices.Equal(skipped, want) || !slices.Equal(undone, want) {
				t.Fatalf("skipped %v and undid %v backwards, want %v", skipped, undone, want)
			}
		}
		boundaries, owed := 0, false
		for _, r := range model {
			if owed = owed || !r.Hidden; r.Kind == 'S' || r.Kind == 'Q' {
				boundaries++
			}
		}
		if !slices.Equal(p.Pending(), model) || p.Boundaries() != boundaries || p.OwesClient() != owed {
			t.Fatalf("at %d: %v with %d boundaries, want %v", number, p.Pending(), p.Boundaries(), model)
		}
	}
}

func TestAGuardHasNoSyncAndLeavesNoBatch(t *testing.T) {
	var p Pipeline[int]
	p.Guard([]Step{{SQL: "DISCARD ALL"}, {Name: "new", SQL: "BEGIN"}, {Name: "prepared"}})
	if pending := p.Pending(); kinds(&p) != "PBEPBEBEC" || p.InBatch() || p.OwesClient() || len(pending) != 1 || !pending[0].EndsWith('3') {
		t.Errorf("sent %s, in a batch: %v", kinds(&p), p.InBatch())
	}
}

func TestFlushIsSentOnceAndOnlyForHeldReplies(t *testing.T) {
	var p Pipeline[int]
	p.Flush()
	p.Close("s", nil)
	p.Flush()
	p.Flush()
	p.Sync()
	if p.Flush(); kinds(&p) != "CHS" || p.InBatch() {
		t.Errorf("sent %s", kinds(&p))
	}
}

func TestAskPadsItsRowsAndKeepsItsError(t *testing.T) {
	var p Pipeline[int]
	var got [][]string
	var failure error
	p.Ask([]string{"SELECT 'a'", "SELEC"}, func(rows [][]string, err error) { got, failure = rows, err })
	hooks, refusal := p.Pending()[0].Hooks, errors.New("refused")
	hooks.Reply('D', []byte("\x00\x01\x00\x00\x00\x01a"))
	hooks.Failure(refusal)
	if hooks.Reply('Z', []byte("I")); len(got) != 1 || got[0][0] != "a" || len(got[0]) != widestRow || !errors.Is(failure, refusal) {
		t.Errorf("got %q, %v", got, failure)
	}
}
