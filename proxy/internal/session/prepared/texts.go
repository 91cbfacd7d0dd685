package prepared

import (
	"sync"

	"github.com/pgherald/pgherald/wire"
)

// DefaultTextBytes bounds the text of all statements of a process.
const DefaultTextBytes = 256 << 20

// allowance is how much text a client may have although others have used up the bound.
const allowance = 128 << 10

// Texts stores each statement's text once for all clients. The zero value has DefaultTextBytes.
type Texts struct {
	// Limit, if set before its first use, replaces DefaultTextBytes.
	Limit int

	mu      sync.Mutex // guards the rest
	entries map[string]*text
	bytes   int
}

type text struct {
	value   string
	holders int
}

// Bytes returns the size of the texts.
func (t *Texts) Bytes() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bytes
}

func (t *Texts) admit(held, more int) error {
	limit := t.Limit
	if limit == 0 {
		limit = DefaultTextBytes
	}
	if held+more <= allowance || t.Bytes()+more <= limit {
		return nil
	}
	err := wire.Errorf("54000", "too many prepared statements: all clients together may have %d MiB of them", limit>>20)
	err.Hint = "Deallocate statements that are no longer needed, or pass long values as parameters."
	return err
}

func (t *Texts) hold(value string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	entry := t.entries[value]
	if entry == nil {
		if t.entries == nil {
			t.entries = map[string]*text{}
		}
		entry = &text{value: value}
		t.entries[value] = entry
		t.bytes += len(value)
	}
	entry.holders++
	return entry.value
}

func (t *Texts) release(value string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	entry := t.entries[value]
	if entry.holders--; entry.holders == 0 {
		delete(t.entries, value)
		t.bytes -= len(value)
	}
}
