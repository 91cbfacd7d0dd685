package published

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// The reasons why a channel cannot go on from its position. The first two are _read_pages's.
const (
	Pruned  = "pruned"
	Rewound = "rewound"
	Unknown = "unknown" // the cursor does not name the channel
)

// Message is one call of pgherald.publish. Its slices are valid during the call that gets it.
type Message struct {
	Channel  string
	Position int64
	Payload  []byte
	Cursor   []byte // empty beyond MaxCursorChannels

	loan *loan // nil if it came in a notification
}

// Sink takes what a Feed yields. It is never called during a query, so it may block. Its errors are returned as they are.
type Sink interface {
	// Ready comes first, and once.
	Ready(cursor []byte, last map[string]int64) error
	Message(Message) error
	// Flush comes before the Feed waits for Postgres.
	Flush() error
}

// Start says where a Feed begins.
type Start struct {
	// Positions has every channel, with its position, Latest or Oldest. Cursor takes precedence.
	Positions map[string]int64
	Cursor    Cursor
	// Reset, if set, is told of a channel that cannot go on, and goes on from its end. Otherwise that is ErrPruned or ErrAhead.
	Reset func(channel, reason string, cursor []byte) error
}

// Feed follows some channels, for one goroutine at a time. After an error of History's, Check lets it go on.
type Feed struct {
	history  *History
	database string
	sink     Sink
	reset    func(channel, reason string, cursor []byte) error

	channels  []*channel // by name
	epoch     int64      // in which every position has been checked
	ready     bool
	converted bool   // the database's encoding is not UTF-8
	cursor    []byte // the latest that the sink has had, or the start's
	round     int    // see NextRound
}

type channel struct {
	name, key string
	position  int64
	epoch     int64 // that the position belongs to, or noEpoch
	unknown   bool  // the start's cursor does not name it

	// These come from the latest answer.
	last      int64
	sequencer uint32 // the only process whose notifications are believed
	readIn    int    // the round
}

// NewFeed does no I/O. The caller listens on the channels and on EpochChannel, and then calls Check.
func (h *History) NewFeed(database string, start Start, sink Sink) *Feed {
	f := &Feed{history: h, database: database, sink: sink, reset: start.Reset, cursor: []byte(start.Cursor.text)}
	for _, name := range slices.Sorted(maps.Keys(start.Positions)) {
		ch := &channel{name: name, key: cursorKey(name), position: start.Positions[name], epoch: noEpoch}
		if position, named := start.Cursor.positions[ch.key]; named {
			ch.position, ch.epoch = position, start.Cursor.epoch
		} else {
			ch.unknown = start.Cursor.text != "" && start.Reset != nil
		}
		f.channels = append(f.channels, ch)
	}
	return f
}

func (f *Feed) channel(name string) *channel {
	index, found := slices.BinarySearchFunc(f.channels, name, func(ch *channel, name string) int { return strings.Compare(ch.name, name) })
	if !found {
		return nil
	}
	return f.channels[index]
}

// Has reports whether the channel is one of the Feed's.
func (f *Feed) Has(name string) bool { return f.channel(name) != nil }

// NextRound says that the caller has taken more notifications from its queue. One read of a channel covers all that were taken before it.
func (f *Feed) NextRound() { f.round++ }

// Check finds out, in one snapshot, whether each position lies in the present history, and how far each channel is.
func (f *Feed) Check(ctx context.Context) error {
	places := make([]place, len(f.channels))
	for i, ch := range f.channels {
		places[i] = place{ch.name, ch.epoch, ch.position}
	}
	answers, err := f.history.check(ctx, f.database, places)
	if err != nil {
		return err
	}
	var resets [][2]string
	for i, ch := range f.channels {
		switch fault := answers[i].fault; {
		case f.reset == nil && fault == Rewound:
			return answers[i].err(ch.name)
		case f.reset == nil: // Reading a pruned channel fails, after Ready has told its last position.
		case ch.unknown:
			resets = append(resets, [2]string{ch.name, Unknown})
			answers[i].after = answers[i].last
		case fault != "":
			resets = append(resets, [2]string{ch.name, fault})
			answers[i].after = answers[i].last
		}
	}
	f.epoch, f.converted = answers[0].epoch, answers[0].converted
	for i, ch := range f.channels {
		ch.position, ch.epoch, ch.unknown = answers[i].after, f.epoch, false
		f.note(ch, answers[i])
	}
	return f.announce(resets)
}

func (f *Feed) note(ch *channel, latest answer) {
	ch.last, ch.sequencer, ch.readIn = latest.last, latest.sequencer, f.round
}

// announce gives the new cursor only with the last reset, so that whoever is cut off before it gets them all again.
func (f *Feed) announce(resets [][2]string) error {
	if len(resets) == 0 {
		f.updateCursor()
	}
	if !f.ready {
		f.ready = true
		last := make(map[string]int64, len(f.channels))
		for _, ch := range f.channels {
			last[ch.name] = ch.last
		}
		if err := f.sink.Ready(f.cursor, last); err != nil {
			return err
		}
	}
	for i, reset := range resets {
		if i == len(resets)-1 {
			f.updateCursor()
		}
		if err := f.reset(reset[0], reset[1], f.cursor); err != nil {
			return err
		}
	}
	return nil
}

func (f *Feed) updateCursor() {
	f.cursor = f.cursor[:0]
	if len(f.channels) <= MaxCursorChannels {
		f.cursor = appendCursor(f.cursor, f.epoch, f.channels)
	}
}

// CatchUp delivers what the latest answers have shown to be missing, a page of each channel in turn.
// It does not chase a channel's end, which a slow sink might never reach while other channels wait.
func (f *Feed) CatchUp(ctx context.Context) error {
	for behind := true; behind; {
		behind = false
		for _, ch := range f.channels {
			if ch.position >= ch.last {
				continue
			}
			behind = true
			if err := f.readPage(ctx, ch, func(latest answer) { ch.sequencer = latest.sequencer }); err != nil {
				return err
			}
		}
	}
	return nil
}

// Notified delivers what a notification on one of the Feed's channels announces, and whatever is missing before it.
func (f *Feed) Notified(ctx context.Context, name string, sender uint32, notification []byte) error {
	ch, announced := f.channel(name), ParseAnnouncement(notification)
	believed := sender == ch.sequencer && announced.Whole && (!f.converted || IsASCII(announced.Payload))
	if believed && announced.Position == ch.position+1 {
		return f.deliver(ch, announced.Payload, nil)
	}
	if announced.Position <= ch.position || ch.readIn == f.round {
		return nil
	}
	if err := f.readPage(ctx, ch, func(latest answer) { f.note(ch, latest) }); err != nil {
		return err
	}
	return f.CatchUp(ctx)
}

func (f *Feed) readPage(ctx context.Context, ch *channel, note func(answer)) error {
	if err := f.sink.Flush(); err != nil {
		return err
	}
	latest, borrowed, err := f.history.read(ctx, f.database, place{ch.name, ch.epoch, ch.position})
	if err != nil {
		return err
	}
	defer borrowed.end()
	switch {
	case latest.fault != "" && f.reset == nil:
		return latest.err(ch.name)
	case latest.fault != "" || latest.epoch != f.epoch:
		return f.Check(ctx) // A cursor has one epoch for all its channels.
	}
	note(latest)
	for payload, more := borrowed.next(); more; payload, more = borrowed.next() {
		if err := f.deliver(ch, payload, borrowed); err != nil {
			return err
		}
	}
	return nil
}

func (f *Feed) deliver(ch *channel, payload []byte, from *loan) error {
	ch.position++
	f.updateCursor()
	return f.sink.Message(Message{ch.name, ch.position, payload, f.cursor, from})
}

func (a answer) err(channel string) error {
	switch {
	case a.fault == Pruned:
		return fmt.Errorf("%w: positions %d to %d of channel %q have been pruned", ErrPruned, a.after+1, a.pruned, channel)
	case a.after > a.last:
		return fmt.Errorf("%w: channel %q is at %d, not %d", ErrAhead, channel, a.last, a.after)
	}
	return fmt.Errorf("%w: position %d of channel %q belongs to another history", ErrAhead, a.after, channel)
}
