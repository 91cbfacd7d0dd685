package prepared

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"
)

type (
	statement = Statement[int]
	client    = Client[int]
)

func TestUndoTakesBackAnyRunOfChanges(t *testing.T) {
	random, texts := rand.New(rand.NewPCG(1, 1)), &Texts{}
	c := NewClient[int](texts, 100)
	for range 2000 {
		named, portals, unnamed, size := maps.Clone(c.named), maps.Clone(c.portals), c.unnamedPortal, texts.Bytes()
		var undos []func()
		for range random.IntN(5) {
			name, st := []string{"", "a", "b"}[random.IntN(3)], &statement{Text: strings.Repeat("x", random.IntN(4)), Origin: Origin(random.IntN(3))}
			if random.IntN(3) == 0 {
				st = nil
			}
			if random.IntN(2) == 0 {
				undos = append(undos, c.Put(name, st))
			} else if undo := c.SetPortal([]byte(name), st); undo != nil {
				undos = append(undos, undo)
			}
		}
		if random.IntN(2) == 0 {
			continue
		}
		for _, undo := range slices.Backward(undos) {
			undo()
		}
		resident := slices.ContainsFunc(c.Names(), func(name string) bool { return c.Get(name).Origin == Resident })
		if !maps.Equal(c.named, named) || !maps.Equal(c.portals, portals) || c.unnamedPortal != unnamed || texts.Bytes() != size || c.HasResident() != resident {
			t.Fatalf("left %v and %v, want %v and %v", c.named, c.portals, named, portals)
		}
	}
	if c.Clear(); texts.Bytes() != 0 || len(texts.entries) != 0 {
		t.Errorf("%d bytes outlive the client", texts.Bytes())
	}
}

func TestTextIsStoredOnceUnderABoundThatSparesSmallClients(t *testing.T) {
	texts := &Texts{Limit: 4 << 20}
	put := func(c *client, name, text string) error {
		err := c.Admit(1, len(text))
		if err == nil {
			c.Put(name, &statement{Text: text})
		}
		return err
	}
	first, second, small := NewClient[int](texts, 100), NewClient[int](texts, 100), NewClient[int](texts, 100)
	for _, c := range []*client{&first, &second} {
		if err := put(c, "s", strings.Repeat("x", 1<<20)); err != nil {
			t.Fatal(err)
		}
	}
	if texts.Bytes() != 1<<20 || unsafe.StringData(first.Get("s").Text) != unsafe.StringData(second.Get("s").Text) {
		t.Errorf("the same text takes %d bytes", texts.Bytes())
	}
	var err error
	for i := 0; err == nil; i++ {
		err = put(&first, fmt.Sprint(i), fmt.Sprintf("%*d", 1<<19, i))
	}
	if !strings.Contains(err.Error(), "all clients together may have 4 MiB") || !strings.Contains(err.Error(), "54000") || texts.Bytes() != texts.Limit {
		t.Errorf("%v at %d bytes", err, texts.Bytes())
	}
	if err := put(&small, "s", "SELECT 1"); err != nil {
		t.Error(err)
	}
}

func TestTheCacheEvictsTheLeastRecentlyUsed(t *testing.T) {
	var c Cache[int]
	shape := func(text string) Shape { return ShapeOf(text, "", "") }
	for _, text := range []string{"a", "b", "c"} {
		c.Store(shape(text), Dialect{}, 0, text)
	}
	c.LookUp(shape("a"), Dialect{}, 0)
	c.Store(shape("c"), Dialect{}, 0, "newer c")
	if closed := c.Trim(2); !slices.Equal(closed, []string{"c", "b"}) || c.LookUp(shape("a"), Dialect{}, 0) != "a" || c.LookUp(shape("b"), Dialect{}, 0) != "" {
		t.Errorf("closed %q", closed)
	}
}

func TestOnlyBorrowedColumnsMayChange(t *testing.T) {
	describe := func(name string) []byte { return []byte("\x00\x01" + name + strings.Repeat("\x00", 19)) }
	for text, mayChange := range map[string]bool{"SELECT * FROM t": false, "/* c */ FETCH c": true, "execute s": true} {
		st := &statement{Text: text}
		first, _ := st.Described("", describe("a"))
		if second, same := st.Described("", describe("b")); same != mayChange || first == second || (st.Shape() == second) != mayChange {
			t.Errorf("%s: same = %v", text, same)
		}
	}
}

func TestTheUnnamedStatementIsTheLastThatWasAccepted(t *testing.T) {
	var u Unnamed[int]
	u.Sent(nil, []byte("\x00one\x00"))
	u.Sent(nil, []byte("\x00skipped\x00"))
	u.Answered(nil, 5)
	u.Skipped(9)
	if st := u.Inspect(); st.Text != "one" || u.InFlight() != 0 || !u.OnBackend() {
		t.Errorf("has %q", st.Text)
	}
	if u.Drop(); u.Inspect() != nil || u.OnBackend() {
		t.Error("it outlives Drop")
	}
}
