package listener

import (
	"crypto/rand"
	"regexp"
	"strings"
	"time"
)

const (
	// markerInterval and markerTimeout together bound how long a connection can answer and yet hear nothing.
	markerInterval = 3 * time.Second
	markerTimeout  = 5 * time.Second
)

// syncIsBarrier matches the releases that were seen to send every committed notification ahead
// of any ReadyForQuery. Nothing documents that, and a development build of 19 does not.
var syncIsBarrier = regexp.MustCompile(`^(15|16|17|18)\.\d`).MatchString

// marker is a notification that a link sends to itself. The queue is in commit order, so all that was
// committed earlier precedes it. Its channel is the link's own, so that no other process hears it.
type marker struct {
	channel string
	always  bool // it is the barrier, and not only a check of health
	// These belong to Send.
	needed bool // the link has been asked to listen
	sent   time.Time
}

func newMarker(serverVersion string) marker {
	return marker{channel: "pgherald_marker_" + strings.ToLower(rand.Text()), always: !syncIsBarrier(serverVersion)}
}

// query returns the query, if any, that must follow a round.
func (m *marker) query(listens bool) string {
	if listens && !m.needed {
		m.needed, m.sent = true, time.Now()
	}
	if !m.needed || !m.always && time.Since(m.sent) < markerInterval {
		return ""
	}
	m.sent = time.Now()
	sql := "LISTEN " + m.channel + ";NOTIFY " + m.channel
	if !m.always {
		sql = "SET LOCAL lock_timeout = 250;" + sql // a check is not worth a wait behind other notifiers
	}
	return sql
}
