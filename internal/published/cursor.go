package published

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

const (
	// MaxCursorChannels is the most channels that one cursor names, as in pgherald.cursor.
	MaxCursorChannels = 100
	// MaxCursorSize holds that many at any position.
	MaxCursorSize = 4096
)

var cursorText = regexp.MustCompile(`^[0-9]{1,18}(\.[0-9a-f]{16}-[0-9]{1,18})+$`)

// Cursor is a parsed cursor. The zero value names no channel. The schema's cursors.sql has the format.
type Cursor struct {
	text      string
	epoch     int64
	positions map[string]int64 // by key
}

// ParseCursor takes the empty text for no cursor.
func ParseCursor(text string) (Cursor, error) {
	switch {
	case text == "":
		return Cursor{}, nil
	case len(text) > MaxCursorSize:
		return Cursor{}, fmt.Errorf("a cursor has at most %d bytes, not %d", MaxCursorSize, len(text))
	case !cursorText.MatchString(text):
		return Cursor{}, errors.New("the cursor is not one that pgherald has given")
	}
	parts := strings.Split(text, ".")
	cursor := Cursor{text: text, positions: make(map[string]int64, len(parts)-1)}
	cursor.epoch, _ = strconv.ParseInt(parts[0], 10, 64) // 18 digits fit
	for _, part := range parts[1:] {
		key, position, _ := strings.Cut(part, "-")
		cursor.positions[key], _ = strconv.ParseInt(position, 10, 64)
	}
	return cursor, nil
}

// Names reports whether the cursor has a position for the channel.
func (c Cursor) Names(channel string) bool {
	_, named := c.positions[cursorKey(channel)]
	return named
}

func cursorKey(channel string) string {
	digest := sha256.Sum256([]byte(channel))
	return hex.EncodeToString(digest[:8])
}

func appendCursor(dst []byte, epoch int64, channels []*channel) []byte {
	dst = strconv.AppendInt(dst, epoch, 10)
	for _, ch := range channels {
		dst = append(append(append(dst, '.'), ch.key...), '-')
		dst = strconv.AppendInt(dst, ch.position, 10)
	}
	return dst
}
