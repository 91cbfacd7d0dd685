package session

import (
	"crypto/rand"
	"encoding/binary"
	"math"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/wire"
)

// When a LISTEN commits on a backend, that backend alone knows the exact moment,
// and for a while it hears the new channels as well as the feed does, or sooner.
// A marker notification that both hear is an exact cut: up to the marker the
// backend's word counts for the new channels, and behind it the feed's.

// maxHeard bounds what is kept of the notifications that a backend delivers.
const maxHeard = 8 << 20

type cutState uint8

const (
	cutUndecided cutState = iota
	cutListening          // the feed has been asked for the marker's channel
	cutSent
	cutDone
)

type handover struct {
	heard      []byte // NotificationResponse messages, in the client's encoding
	overflowed bool
	// late is set if the feed got some channel only after its LISTEN had committed.
	late   bool
	marker string
}

func (s *Session) heardOnBackend(frame []byte) {
	b := s.backend
	if !b.listens {
		b.listens = true
		s.host.Announce(HiddenListen)
		return
	}
	if s.overflowed = s.overflowed || len(s.heard)+len(frame) > maxHeard || b.reply.remaining > 0; s.overflowed || len(frame) < wire.HeaderSize+4 {
		return
	}
	s.heard = append(s.heard, frame...)
	if sender := s.heard[len(s.heard)-len(frame)+wire.HeaderSize:]; binary.BigEndian.Uint32(sender) == b.processID {
		binary.BigEndian.PutUint32(sender, s.processID)
	}
}

// handOver holds the steps of the cut. It follows a barrier.
func (s *Session) handOver() bool {
	switch s.cut {
	case cutUndecided:
		added := false
		for _, c := range s.channels {
			added = added || !c.established
		}
		// A channel that a statement has added unseen is late even if a later LISTEN has named it in time.
		if s.late = s.late || s.mustReadChannels(); !added || s.backend == nil || !s.late && s.feed.Lag() == 0 {
			return true
		}
		s.cut, s.marker = cutListening, hiddenPrefix+strings.ToLower(rand.Text())
		s.join([]string{s.marker})
		return false
	case cutListening:
		s.cut = cutSent
		delete(s.channels, s.marker)
		s.askQuietly("LISTEN "+s.marker+";NOTIFY "+s.marker, func([][]string, error) { s.barrier = barrierDue })
		return false
	case cutSent:
		s.cut = cutDone
		s.mergeAtMarker()
	}
	return s.phase < leaving
}

func (s *Session) mergeAtMarker() {
	queued, loss := s.feed.Read(nil, math.MaxInt)
	s.feed.Unlisten([]string{s.marker})
	s.due = 0
	queued, untranslatable := s.translate(nil, queued)
	isMarker := func(frame []byte) bool { return channelOf(frame) == s.marker }
	fromFeed, fromBackend := splitFrames(queued), splitFrames(s.heard)
	feedCut, backendCut := slices.IndexFunc(fromFeed, isMarker), slices.IndexFunc(fromBackend, isMarker)
	if feedCut >= 0 && backendCut >= 0 {
		established := map[string]bool{}
		for name, c := range s.channels {
			if converted, ok := s.converter().convert([]byte(name)); ok {
				established[string(converted)] = c.established
			}
		}
		fromFeed = append(merge(fromFeed[:feedCut], fromBackend[:backendCut], established, s.late), fromFeed[feedCut+1:]...)
	} else if fromFeed = slices.DeleteFunc(fromFeed, isMarker); loss == nil {
		loss = wire.Errorf("08006", "notifications sent while LISTEN took effect may have been lost")
	}
	s.held = slices.Concat(fromFeed...)
	for _, err := range []error{untranslatable, loss} {
		if err != nil {
			s.heldLoss = err
		}
	}
}

// merge restores the commit order of two lists that end at the same moment.
// For each channel, one list's notifications are a suffix of the other's. The
// map has the client's channels: true if the feed has had it all along.
func merge(fromFeed, fromBackend [][]byte, established map[string]bool, late bool) (merged [][]byte) {
	remaining := map[string]int{}
	for _, frame := range fromFeed {
		remaining[channelOf(frame)]++
	}
	for i, j := len(fromFeed)-1, len(fromBackend)-1; i >= 0 || j >= 0; {
		if j >= 0 {
			name := channelOf(fromBackend[j])
			if both := remaining[name] > 0 && channelOf(fromFeed[i]) == name; both || remaining[name] == 0 {
				// Of an old channel, what only the backend has is what the feed has delivered already. Of a new
				// one that the feed got in time, it is from before the LISTEN, and its place among the rest is unknown.
				if old, listening := established[name]; listening && (both || !old && late) {
					merged = append(merged, fromBackend[j])
				}
				if j--; both {
					remaining[name]--
					i--
				}
				continue
			}
		}
		name := channelOf(fromFeed[i])
		if established[name] {
			merged = append(merged, fromFeed[i])
		}
		remaining[name]--
		i--
	}
	slices.Reverse(merged)
	return merged
}

func splitFrames(data []byte) (frames [][]byte) {
	for len(data) > 0 {
		_, size := wire.Header(data)
		frames, data = append(frames, data[:size]), data[size:]
	}
	return frames
}

func channelOf(frame []byte) string {
	name, _, _ := wire.CutString(frame[wire.HeaderSize+4:])
	return string(name)
}
