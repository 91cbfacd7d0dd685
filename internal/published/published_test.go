package published

import (
	"maps"
	"testing"
	"testing/synctest"
	"time"
)

func TestPagesAreSharedCountedAndRecalledOnlyForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1000 + payloadOverhead
		var counted int64
		limit := int64(4 * size)
		l := &NewHistory(HistoryOptions{Limit: func() int64 { return limit }, Account: func(change int64) { counted += change }}).pages
		lend := func(after int64) *loan {
			time.Sleep(time.Millisecond)
			return l.lend(pageKey{after: after}, [][]byte{make([]byte, 1000)})
		}
		expect := func(hasRoom bool, pages int64) {
			t.Helper()
			if got := l.makeRoom(); got != hasRoom || counted != pages*size {
				t.Fatalf("room is %v with %d bytes, want %v with %d pages", got, counted, hasRoom, pages)
			}
		}

		writing, evicted := lend(0), false
		release := Message{loan: writing}.Hold(func() { evicted = true })
		writing.end()
		older, twin, newer := lend(1), lend(1), lend(2)
		expect(true, 3)
		newest := lend(3)
		expect(false, 4)

		time.Sleep(loanPatience)
		expect(true, 3)
		for loan, want := range map[*loan]bool{older: false, twin: false, newer: true, newest: true} {
			if _, has := loan.next(); has != want || evicted {
				t.Fatalf("a loan has its page: %v, want %v; evicted: %v", has, want, evicted)
			}
		}

		limit = size
		expect(true, 0)
		release()
		older.end()
		if !evicted || counted != 0 || len(l.shared)+len(l.loans) != 0 {
			t.Fatalf("evicted: %v, with %d bytes left", evicted, counted)
		}
	})
}

func FuzzParseCursor(f *testing.F) {
	f.Add("17." + cursorKey("a") + "-12." + cursorKey("b") + "-0")
	f.Fuzz(func(t *testing.T, text string) {
		cursor, err := ParseCursor(text)
		if err != nil || text == "" {
			return
		}
		var channels []*channel
		for key, position := range cursor.positions {
			if position < 0 {
				t.Fatalf("position %d", position)
			}
			channels = append(channels, &channel{key: key, position: position})
		}
		again, err := ParseCursor(string(appendCursor(nil, cursor.epoch, channels)))
		if err != nil || again.epoch != cursor.epoch || !maps.Equal(again.positions, cursor.positions) {
			t.Fatalf("%+v became %+v and %v", cursor, again, err)
		}
	})
}
