package channels

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/wire"
)

// The model keeps a copy of the channels for each savepoint.
func TestASetFollowsTheModel(t *testing.T) {
	type copyOf struct {
		name     string
		channels []string
	}
	random := rand.New(rand.NewPCG(1, 1))
	var s Set
	var committed, working []string
	var savepoints []copyOf
	for range 20000 {
		verb, name := Verb(1+random.IntN(int(Rollback))), "xyz"[random.IntN(3):][:1]
		at := -1
		for i, savepoint := range savepoints {
			if savepoint.name == name {
				at = i
			}
		}
		switch {
		case verb == Listen && !slices.Contains(working, name):
			working = append(slices.Clone(working), name)
		case verb == Unlisten:
			working = slices.DeleteFunc(slices.Clone(working), func(other string) bool { return other == name })
		case verb == UnlistenAll:
			working = nil
		case verb == Savepoint:
			savepoints = append(savepoints, copyOf{name, working})
		case (verb == Release || verb == RollbackTo) && at < 0:
			continue // Postgres refuses it
		case verb == Release:
			savepoints = savepoints[:at]
		case verb == RollbackTo:
			working, savepoints = savepoints[at].channels, savepoints[:at+1]
		case verb == Commit:
			committed, savepoints = working, nil
		case verb == Rollback:
			working, savepoints = committed, nil
		}
		if s.Follow(verb, name); !slices.Equal(s.Listened(), committed) || !slices.Equal(s.ListenedAfterCommit(), working) {
			t.Fatalf("has %v and then %v, want %v and %v", s.Listened(), s.ListenedAfterCommit(), committed, working)
		}
		if verb == Commit {
			s.Prune()
			s.Subscribed(s.Missing())
			if s.Establish(); s.Len() != len(committed) || s.Added() || s.Changed() {
				t.Fatalf("%d channels are left of %v", s.Len(), committed)
			}
		}
	}
}

// queue is a feed that a test fills.
type queue struct {
	Feed
	frames []byte
}

func (q *queue) Listen([]string)   {}
func (q *queue) Unlisten([]string) {}
func (q *queue) Lag() int          { return len(q.frames) }

func (q *queue) Read(dst []byte, limit int) ([]byte, error) {
	for start := len(dst); len(q.frames) > 0 && len(dst)-start < limit; {
		_, size := wire.Header(q.frames)
		dst, q.frames = append(dst, q.frames[:size]...), q.frames[size:]
	}
	return dst, nil
}

func frames(notifications ...string) (data []byte) {
	for _, text := range notifications {
		channel, payload, _ := strings.Cut(text, "=")
		data = wire.Append(data, 'A', string(binary.BigEndian.AppendUint32(nil, 7)), channel, "\x00", payload, "\x00")
	}
	return data
}

func take(in *Inbox, all bool, encodings Encodings) (got []string, loss error) {
	data, losses, _ := in.Take(nil, all, encodings, false)
	for _, frame := range split(data) {
		got = append(got, strings.Replace(string(frame[wire.HeaderSize+senderSize:len(frame)-1]), "\x00", "=", 1))
	}
	return got, errors.Join(losses[:]...)
}

func TestOnlyWhatPrecedesTheBarrierIsDue(t *testing.T) {
	feed := &queue{frames: frames("a=é", "a=€")}
	in := &Inbox{Feed: feed}
	in.Join(nil)
	in.Passed(nil)
	feed.frames = append(feed.frames, frames("a=later")...)
	got, loss := take(in, false, Encodings{Server: "UTF8", Client: "LATIN1"})
	if !slices.Equal(got, []string{"a=\xe9"}) || !strings.Contains(fmt.Sprint(loss), "22P05") || in.Due() || in.NeedsBarrier() {
		t.Errorf("took %q and %v", got, loss)
	}
}

func TestAHandoverJoinsBothSourcesInCommitOrder(t *testing.T) {
	for name, c := range map[string]struct {
		late                bool
		feed, backend, want []string
	}{
		"the feed was early": {false, []string{"new=before", "old=1", "new=2"}, []string{"new=2"}, []string{"old=1", "new=2"}},
		"the feed was late":  {true, []string{"old=2", "new=3"}, []string{"new=1", "old=2", "new=3"}, []string{"new=1", "old=2", "new=3"}},
	} {
		var set Set
		for _, channel := range []string{"old", "new"} {
			set.Establish()
			set.Follow(Listen, channel)
			set.Follow(Commit, "")
		}
		h := Handover{late: c.late}
		marker := h.Begin() + "="
		h.Mark(&set)
		for _, frame := range split(frames(append(c.backend, marker)...)) {
			h.Hear(frame, true, 0, 0)
		}
		in := &Inbox{Feed: &queue{frames: frames(append(c.feed, marker, "new=behind")...)}}
		h.Merge(&set, in, Encodings{}, true)
		if got, loss := take(in, true, Encodings{}); !slices.Equal(got, append(c.want, "new=behind")) || loss != nil {
			t.Errorf("%s: got %q and %v", name, got, loss)
		}
	}
}

func TestAHandoverWithoutItsMarkerIsALoss(t *testing.T) {
	var h Handover
	in := &Inbox{Feed: &queue{frames: frames(h.Begin() + "=")}}
	h.Merge(&Set{}, in, Encodings{}, true)
	if got, loss := take(in, true, Encodings{}); len(got) > 0 || loss == nil {
		t.Errorf("got %q and %v", got, loss)
	}
}
