package channels

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"math"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

// Of the notifications that a backend delivers, maxPayloads bytes are kept whole. Of
// the rest, up to maxHeard, only the channel is, which suffices if the feed has them too.
const (
	maxPayloads = 16 << 20
	maxHeard    = 64 << 20
)

// abridged is the type of a message that stands for a notification without its payload.
const abridged = 'a'

// Stage is how far a Handover has come.
type Stage uint8

// The stages.
const (
	Undecided Stage = iota
	Joining         // the feed has been asked for the marker's channel
	Marked          // the backend has been told to send the marker
	Merged
)

// Handover finds the moment at which a LISTEN has committed on a backend. That backend alone knows it, and
// for a while it hears the new channels as well as the feed does, or sooner. A marker notification that both
// hear is an exact cut: up to the marker the backend's word counts for the new channels, and behind it the feed's.
type Handover struct {
	heard  []byte // NotificationResponse messages, in the client's encoding
	full   bool
	late   bool
	stage  Stage
	marker string
}

// Stage returns how far it has come.
func (h *Handover) Stage() Stage { return h.stage }

// Late reports whether the feed may have got some channel only after its LISTEN had committed.
func (h *Handover) Late() bool { return h.late }

// SetLate records that.
func (h *Handover) SetLate() { h.late = true }

// Hear takes a notification from the backend, whose own it marks as the client's. If it is not whole, only its start is there.
func (h *Handover) Hear(frame []byte, whole bool, backend, client uint32) {
	if h.full = h.full || !whole || len(h.heard)+len(frame) > maxHeard; h.full || len(frame) < wire.HeaderSize+senderSize {
		return
	}
	if len(h.heard) > maxPayloads {
		h.heard = wire.Append(h.heard, abridged, "\x00\x00\x00\x00", channelOf(frame), "\x00")
		return
	}
	h.heard = append(h.heard, frame...)
	if sender := h.heard[len(h.heard)-len(frame)+wire.HeaderSize:]; binary.BigEndian.Uint32(sender) == backend {
		binary.BigEndian.PutUint32(sender, client)
	}
}

// HasHeard reports whether the backend has begun to deliver, which it does between transactions. It allows nil.
func (h *Handover) HasHeard() bool { return h != nil && len(h.heard) > 0 }

// Begin returns the marker's channel, which the feed must join.
func (h *Handover) Begin() string {
	h.stage, h.marker = Joining, pgtext.Hidden+strings.ToLower(rand.Text())
	return h.marker
}

// Mark returns the statements that send the marker. A barrier must follow them.
func (h *Handover) Mark(set *Set) []string {
	h.stage = Marked
	delete(set.channels, h.marker)
	return []string{"LISTEN " + h.marker, "NOTIFY " + h.marker}
}

// Merge makes what the client is owed, from both sources, the next that the inbox gives.
func (h *Handover) Merge(set *Set, in *Inbox, encodings Encodings, closesOnLoss bool) {
	h.stage = Merged
	queued, loss := in.Read(nil, math.MaxInt)
	in.Unlisten([]string{h.marker})
	queued, untranslatable := encodings.translate(queued, 0, closesOnLoss)
	isMarker := func(frame []byte) bool { return channelOf(frame) == h.marker }
	fromFeed, fromBackend := split(queued), split(h.heard)
	feedCut, backendCut := slices.IndexFunc(fromFeed, isMarker), slices.IndexFunc(fromBackend, isMarker)
	if feedCut >= 0 && backendCut >= 0 {
		established := map[string]bool{}
		for name, c := range set.channels {
			if converted, ok := encodings.convert([]byte(name)); ok {
				established[string(converted)] = c.established
			}
		}
		fromFeed = append(merge(fromFeed[:feedCut], fromBackend[:backendCut], established, h.late), fromFeed[feedCut+1:]...)
	}
	count := len(fromFeed)
	fromFeed = slices.DeleteFunc(fromFeed, func(frame []byte) bool { return frame[0] == abridged || isMarker(frame) })
	if loss == nil && (feedCut < 0 || backendCut < 0 || len(fromFeed) < count) {
		loss = wire.Errorf("08006", "notifications sent while LISTEN took effect may have been lost")
	}
	if in.due, in.heldLoss = 0, cmp.Or(loss, untranslatable); len(fromFeed) > 0 {
		in.held = bytes.Join(fromFeed, nil)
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
				if old, listening := established[name]; listening && both && fromBackend[j][0] == abridged {
					merged = append(merged, fromFeed[i])
				} else if listening && (both || !old && late) {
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
