package listener

import (
	"bytes"
	"io"
	"net"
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
