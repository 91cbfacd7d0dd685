package listener

import (
	"bytes"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/wire"
)

type scriptedSocket struct {
	net.Conn
	script io.Reader
}

func (s scriptedSocket) Read(data []byte) (int, error)   { return s.script.Read(data) }
func (s scriptedSocket) SetReadDeadline(time.Time) error { return nil }

type sinkFunc func(frame []byte)

func (f sinkFunc) Notification(frame []byte) { f(frame) }
func (f sinkFunc) Flush()                    {}

// thawed is a socket as a process finds it that was frozen: past its deadline, with the reply waiting.
type thawed struct {
	reply   io.Reader
	expired bool
}

func (s *thawed) Read(data []byte) (int, error) {
	if !s.expired {
		s.expired = true
		return 0, os.ErrDeadlineExceeded
	}
	return s.reply.Read(data)
}

func TestTheTimeForWhichTheProcessWasFrozenIsNoSilence(t *testing.T) {
	socket := scriptedSocket{script: &thawed{reply: bytes.NewReader(wire.Append(nil, 'Z', "I"))}}
	if refusal, err := newPostgresLink(socket, "18.0").Receive(sinkFunc(nil)); refusal != nil || err != nil {
		t.Errorf("got %v, %v", refusal, err)
	}
}

func FuzzReceive(f *testing.F) {
	frame := notification.Append(nil, notification.Fields{Sender: 7, Channel: []byte("a"), Payload: []byte("hi")})
	f.Add(wire.Append(frame, 'Z', "I"))
	f.Add(wire.Append(wire.Append(nil, 'E', "VERROR\x00C25006\x00Mno\x00\x00"), 'Z', "I"))
	f.Add(wire.Append(nil, 'A', "pid.unended"))
	f.Add([]byte("A\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		link := newPostgresLink(scriptedSocket{script: bytes.NewReader(stream)}, "18.0")
		sink := sinkFunc(func(frame []byte) {
			fields, _ := notification.Parse(frame)
			if !bytes.Equal(notification.Append(nil, fields), frame) {
				t.Fatalf("passed on a malformed notification: %q", frame)
			}
		})
		for {
			if _, err := link.Receive(sink); err != nil {
				return
			}
		}
	})
}
