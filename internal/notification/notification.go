// Package notification reads and writes NotificationResponse messages, the form
// in which a notification travels from Postgres's socket to a client's.
package notification

import (
	"encoding/binary"
	"iter"
	"strings"

	"github.com/pgherald/pgherald/wire"
)

const (
	senderEnd      = wire.HeaderSize + 4
	maxChannelSize = 63
)

// Fields are the parts of a message. They alias it.
type Fields struct {
	Sender           uint32
	Channel, Payload []byte
}

// Parse reports whether frame is exactly one well-formed message.
func Parse(frame []byte) (Fields, bool) {
	if len(frame) < senderEnd {
		return Fields{}, false
	}
	kind, size := wire.Header(frame)
	channel, rest, _ := wire.CutString(frame[senderEnd:])
	payload, rest, ended := wire.CutString(rest)
	return Fields{Sender(frame), channel, payload}, kind == 'A' && size == len(frame) && ended && len(rest) == 0
}

// Frames splits messages that stand back to back. Where a length word is
// invalid, the rest comes as one piece, which Parse refuses.
func Frames(data []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for rest := data; len(rest) > 0; {
			size := len(rest)
			if size >= wire.HeaderSize {
				if _, claimed := wire.Header(rest); claimed >= wire.HeaderSize {
					size = min(size, claimed)
				}
			}
			if !yield(rest[:size]) {
				return
			}
			rest = rest[size:]
		}
	}
}

// Append appends the message with these fields.
func Append(dst []byte, fields Fields) []byte {
	dst, start := wire.Begin(dst, 'A')
	dst = binary.BigEndian.AppendUint32(dst, fields.Sender)
	dst = append(append(dst, fields.Channel...), 0)
	dst = append(append(dst, fields.Payload...), 0)
	return wire.End(dst, start)
}

// Channel returns the channel of a well-formed message.
func Channel(frame []byte) []byte {
	channel, _, _ := wire.CutString(frame[senderEnd:])
	return channel
}

// Sender returns the process id in a well-formed message.
func Sender(frame []byte) uint32 { return binary.BigEndian.Uint32(frame[wire.HeaderSize:]) }

// SetSender overwrites the process id in a well-formed message.
func SetSender(frame []byte, sender uint32) {
	binary.BigEndian.PutUint32(frame[wire.HeaderSize:], sender)
}

// CheckChannel refuses a name that no notification can have.
func CheckChannel(name string) error {
	switch {
	case name == "":
		return wire.Errorf("22023", "channel name cannot be empty")
	case len(name) > maxChannelSize:
		return wire.Errorf("22023", "channel name too long: %d bytes, of at most %d", len(name), maxChannelSize)
	case strings.IndexByte(name, 0) >= 0:
		return wire.Errorf("22023", "channel name cannot hold a zero byte")
	}
	return nil
}
