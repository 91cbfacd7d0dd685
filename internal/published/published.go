package published

import (
	"bytes"
	"errors"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
)

// The starts that are not positions.
const (
	Latest = -1 // after the channel's last message
	Oldest = -2 // before the oldest that is kept
)

// EpochChannel is notified when the epoch or the sequencer has changed.
const EpochChannel = "pgherald_epoch"

// The errors that no retry cures.
var (
	ErrPruned = errors.New("retention has removed messages after this position")
	ErrAhead  = errors.New("the database has gone back, through a restore or a failover")
)

// Announcement is what a notification says of a published message.
type Announcement struct {
	Position int64  // 0 if the notification does not start with one
	Payload  []byte // aliases the notification
	Whole    bool   // false if the payload did not fit
}

// ParseAnnouncement reads "POSITION PAYLOAD" or "POSITION".
func ParseAnnouncement(notification []byte) Announcement {
	number, payload, whole := bytes.Cut(notification, []byte(" "))
	position, err := strconv.ParseUint(string(number), 10, 63)
	if err != nil {
		return Announcement{}
	}
	return Announcement{int64(position), payload, whole}
}

// Lasting reports whether trying again would meet the same error.
func Lasting(err error) bool {
	// Not supported, bad data, login refused, no such database, no such schema, no such function or no right to it.
	lasting := []string{"0A", "22", "28", "3D", "3F", "42"}
	return slices.Contains(lasting, errorClass(err)) || errors.Is(err, ErrPruned) || errors.Is(err, ErrAhead)
}

// IsBadData reports whether Postgres has refused a value, as it does with text that an encoding cannot hold.
func IsBadData(err error) bool { return errorClass(err) == "22" }

func errorClass(err error) string {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return refusal.Code[:min(2, len(refusal.Code))]
	}
	return ""
}

// IsASCII reports whether text is the same in every encoding that a database can have.
func IsASCII[T string | []byte](text T) bool {
	for i := range len(text) {
		if text[i] >= 0x80 {
			return false
		}
	}
	return true
}
