package published

import (
	"strconv"
	"strings"
)

// EpochChannel is notified when the epoch or the sequencer has changed.
const EpochChannel = "pgherald_epoch"

// Announcement is what a notification says of a published message.
type Announcement struct {
	Position int64 // 0 if the notification does not start with one
	Payload  string
	Whole    bool // false if the payload did not fit
}

// ParseAnnouncement reads "POSITION PAYLOAD" or "POSITION".
func ParseAnnouncement(notification string) Announcement {
	number, payload, whole := strings.Cut(notification, " ")
	position, err := strconv.ParseUint(number, 10, 63)
	if err != nil {
		return Announcement{}
	}
	return Announcement{int64(position), payload, whole}
}
