package fanout

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/internal/notification"
)

// plainQueue is the obvious subscriber: a list of frames of its own.
type plainQueue struct {
	*client
	channels        map[string]bool
	frames          [][]byte
	backend, sender uint32
}

func TestQueuesBehaveLikePlainLists(t *testing.T) {
	t.Parallel()
	names := rapid.SampledFrom([]string{"a", "b", "c", "d", "e", "f"})
	rapid.Check(t, func(t *rapid.T) {
		source := make(feed)
		r := startRouter(t, source.source, Options{})
		var all []*plainQueue
		for range 3 {
			all = append(all, &plainQueue{client: subscribe(t, r, "db"), channels: map[string]bool{}})
		}
		subscribe(t, r, "db", "keeps the link open")
		pick := func(t *rapid.T) *plainQueue { return all[rapid.IntRange(0, len(all)-1).Draw(t, "subscriber")] }
		published := 0
		t.Repeat(map[string]func(*rapid.T){
			"listen": func(t *rapid.T) {
				q, channels := pick(t), rapid.SliceOfN(names, 0, 6).Draw(t, "channels")
				q.mustListen(channels...)
				for _, name := range channels {
					q.channels[name] = true
				}
			},
			"unlisten": func(t *rapid.T) {
				q, name := pick(t), names.Draw(t, "channel")
				q.Unlisten([]string{name})
				delete(q.channels, name)
				q.frames = slices.DeleteFunc(q.frames, func(frame []byte) bool { return string(notification.Channel(frame)) == name })
			},
			"publish": func(t *rapid.T) {
				for _, name := range rapid.SliceOfN(names, 1, 10).Draw(t, "channels") {
					published++
					backend := rapid.Uint32Range(1, 2).Draw(t, "backend")
					source.publish(frameOf(backend, name, fmt.Sprint(published)), 1)
					for _, q := range all {
						sender := backend
						if backend == q.backend {
							sender = q.sender
						}
						if q.channels[name] {
							q.frames = append(q.frames, frameOf(sender, name, fmt.Sprint(published)))
						}
					}
				}
			},
			"own": func(t *rapid.T) {
				q := pick(t)
				q.backend = rapid.Uint32Range(0, 2).Draw(t, "backend")
				q.sender = 100 * q.backend
				q.SetOwn(q.backend, q.sender)
			},
			"read": func(t *rapid.T) {
				q, limit := pick(t), rapid.IntRange(0, 200).Draw(t, "limit")
				var want []byte
				for len(q.frames) > 0 && len(want) < max(limit, 1) {
					want, q.frames = append(want, q.frames[0]...), q.frames[1:]
				}
				if got, loss := q.Read([]byte("kept"), limit); string(got) != "kept"+string(want) || loss != nil {
					t.Fatalf("read %q and %v, want %q", got, loss, want)
				}
			},
			"": func(t *rapid.T) {
				for _, q := range all {
					if got, want := q.Lag(), len(bytes.Join(q.frames, nil)); got != want {
						t.Fatalf("lag is %d, want %d", got, want)
					}
				}
			},
		})
		for _, q := range all {
			q.Close()
		}
		if left := r.Stats().QueuedBytes; left != 0 || len(r.Channels()) != 1 {
			t.Fatalf("%d bytes and %v are left", left, r.Channels())
		}
	})
}
