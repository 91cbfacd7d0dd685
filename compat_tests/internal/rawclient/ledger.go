package rawclient

import (
	"bytes"
	"strings"
)

// ledger knows which replies the server owes, so that a client can wait for
// exactly those instead of waiting for silence.
type ledger struct {
	owed     []byte // kinds of the messages not yet answered; CopyDone and CopyFail mark where a COPY ends
	skipping bool   // after an error the server discards messages until a Sync, and none has been sent
	copying  bool   // the server waits for COPY data and ignores Sync
	unsynced bool   // extended-protocol messages have been sent that a Sync would commit
}

const extendedKinds = "PBDEC"

func among(kind byte, kinds string) bool { return strings.IndexByte(kinds, kind) >= 0 }

func (l *ledger) sent(kind byte) {
	switch {
	case l.copying:
		l.copying = !among(kind, "cf")
	case l.skipping && kind != 'S':
	case among(kind, extendedKinds):
		l.owed, l.unsynced = append(l.owed, kind), true
	case among(kind, "QSF"):
		l.owed, l.unsynced, l.skipping = append(l.owed, kind), l.unsynced && kind != 'S', false
	case among(kind, "cf") && len(l.owed) > 0:
		l.owed = append(l.owed, kind)
	}
}

func (l *ledger) received(kind byte) {
	if len(l.owed) == 0 {
		return
	}
	switch oldest := l.owed[0]; {
	case kind == 'G':
		l.startCopy()
	case kind == 'E' && among(oldest, extendedKinds):
		l.copying = false
		if sync := bytes.IndexByte(l.owed, 'S'); sync >= 0 {
			l.owed = l.owed[sync:]
		} else {
			l.owed, l.skipping, l.unsynced = nil, true, true
		}
	case kind == 'E':
		l.copying = false
	case kind == 'Z', among(kind, "123"), oldest == 'D' && among(kind, "Tn"), oldest == 'E' && among(kind, "CIs"):
		l.owed = l.owed[1:]
	}
	l.owed = bytes.TrimLeft(l.owed, "cf")
}

// ready follows a ReadyForQuery. A simple query commits an open batch on Postgres 15, but not on 18.
func (l *ledger) ready(status byte) {
	if status == 'I' && len(l.owed) == 0 {
		l.unsynced = false
	}
}

func (l *ledger) startCopy() {
	if end := bytes.IndexAny(l.owed, "cf"); end >= 0 {
		l.owed = append(l.owed[:1], l.owed[end+1:]...)
	} else {
		l.owed, l.copying, l.unsynced = l.owed[:1], true, l.owed[0] == 'E'
	}
}

func (l *ledger) waiting() bool { return len(l.owed) > 0 && !l.copying }
