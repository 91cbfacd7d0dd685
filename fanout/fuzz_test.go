package fanout

import (
	"bytes"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/notification"
)

func encode(f *testing.F, message proto.Message) []byte {
	f.Helper()
	data, err := proto.Marshal(message)
	if err != nil {
		f.Fatal(err)
	}
	return data
}

type recordingSink struct{ frames []byte }

func (s *recordingSink) Flush() {}
func (s *recordingSink) Notification(frame []byte) {
	fields, _ := notification.Parse(frame)
	s.frames = notification.Append(s.frames, fields)
}

// Whatever a hub sends, a gateway passes on only well-formed notifications, and all of a batch that it accepts.
func FuzzHubResponse(f *testing.F) {
	f.Add(encode(f, &pgheraldv1.AttachResponse{Sequence: 1, Notifications: append(frameOf(1, "a", "x"), frameOf(2, "b", "")...)}))
	f.Add(encode(f, &pgheraldv1.AttachResponse{Sequence: 2, Notifications: frameOf(1, "a", "skips one")}))
	f.Add(encode(f, &pgheraldv1.AttachResponse{Sequence: 1, Notifications: frameOf(1, "a", "x\x00y")}))
	f.Add(encode(f, &pgheraldv1.AttachResponse{Sequence: 1, Reply: &pgheraldv1.Reply{Round: 1, Refusal: &pgheraldv1.Refusal{Message: []byte("a\x00b")}}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		var response pgheraldv1.AttachResponse
		if proto.Unmarshal(data, &response) != nil {
			return
		}
		var link hubLink
		var sink recordingSink
		link.round.Store(&pgheraldv1.Round{Number: 1})
		err := link.consume(&response, &sink)
		rest, isPrefix := bytes.CutPrefix(response.GetNotifications(), sink.frames)
		if !isPrefix || err == nil && len(rest) > 0 || len(sink.frames) > 0 && response.GetSequence() != 1 {
			t.Fatalf("passed on %q of %v: %v", sink.frames, &response, err)
		}
		if refusal := fromRefusal(response.GetReply().GetRefusal()); refusal != nil && bytes.IndexByte([]byte(refusal.Error()), 0) >= 0 {
			t.Fatalf("a zero byte in %q", refusal)
		}
	})
}

// Whatever a gateway sends, its session leaves nothing behind.
func FuzzGatewayRequests(f *testing.F) {
	listen := encode(f, &pgheraldv1.AttachRequest{Round: &pgheraldv1.Round{Number: 1, Listen: toBytes([]string{"a", "a", "b"})}})
	f.Add(listen, encode(f, &pgheraldv1.AttachRequest{Acknowledged: 1, Round: &pgheraldv1.Round{Number: 2, Unlisten: toBytes([]string{"a", "z"})}}), true)
	f.Add(listen, encode(f, &pgheraldv1.AttachRequest{Round: &pgheraldv1.Round{Number: 7, Listen: toBytes([]string{""})}}), false)
	f.Add(listen, encode(f, &pgheraldv1.AttachRequest{Acknowledged: 1 << 63}), true)
	f.Fuzz(func(t *testing.T, first, second []byte, settle bool) {
		source := make(feed)
		r := startRouter(t, source.source, Options{})
		h := NewHub(r, HubOptions{ReplayBytes: 1})
		s, err := h.newSession(h.clusters[""], "db", "fuzz")
		if err != nil {
			t.Fatal(err)
		}
		bystander := subscribe(t, r, "db", "a")
		for _, data := range [][]byte{first, second} {
			var request pgheraldv1.AttachRequest
			if proto.Unmarshal(data, &request) == nil {
				s.handle(&request)
			}
			if settle {
				bystander.mustListen()
			}
			source.publish(frameOf(1, "a", ""), 1)
		}
		s.close(errGatewayLeft)
		bystander.expect("a=", "a=")
		if len(r.Channels()) != 1 || r.Stats().QueuedBytes != 0 || h.buffered.Load() != 0 {
			t.Fatalf("left %v, %+v and %d bytes", r.Channels(), r.Stats(), h.buffered.Load())
		}
	})
}
