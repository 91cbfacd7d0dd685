package fanout

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/pgherald/pgherald/internal/published"
)

const (
	// eventsBatch is about how many bytes a stream writes at a time.
	eventsBatch = 16 << 10
	// escapeBatch is how much of a payload is escaped at a time, which may make it six times as long.
	escapeBatch = 2 << 10
	// writePatience is how long a browser may take to make room for one write.
	writePatience = 30 * time.Second
)

var eventBuffers = sync.Pool{New: func() any { return new([]byte) }}

// eventWriter puts what a feed yields in the format of server-sent events. The data is one line of JSON, so no payload can end it.
type eventWriter struct {
	begin  func() (eventBody, error) // nil once it has been called
	end    func()
	body   eventBody // nil until Ready
	buffer *[]byte   // nil while nothing is unwritten
}

func (w *eventWriter) unwritten() *[]byte {
	if w.buffer == nil {
		w.buffer, _ = eventBuffers.Get().(*[]byte)
	}
	return w.buffer
}

func (w *eventWriter) Ready(cursor []byte, _ map[string]int64) (err error) {
	w.body, err = w.begin()
	w.begin = nil
	if err != nil {
		return err
	}
	out := w.unwritten()
	*out = append(appendEventHead(appendRetry(*out), "ready", cursor), "{}\n\n"...)
	return nil
}

func (w *eventWriter) Message(m published.Message) error {
	if len(m.Payload) > published.SmallPayload {
		defer m.Hold(w.end)()
	}
	out := w.unwritten()
	*out = appendEventHead(*out, "message", m.Cursor)
	*out = appendEscaped(append(*out, `{"channel":"`...), []byte(m.Channel))
	*out = strconv.AppendInt(append(*out, `","position":`...), m.Position, 10)
	*out = append(*out, `,"payload":"`...)
	rest := m.Payload
	for len(rest) > escapeBatch {
		cut := escapeBatch
		for cut > escapeBatch-utf8.UTFMax && !utf8.RuneStart(rest[cut]) {
			cut--
		}
		if err := w.add(rest[:cut], ""); err != nil {
			return err
		}
		rest = rest[cut:]
	}
	return w.add(rest, "\"}\n\n")
}

func (w *eventWriter) reset(channel, reason string, cursor []byte) error {
	out := w.unwritten()
	*out = append(appendEventHead(*out, "reset", cursor), `{"channel":"`...)
	return w.add([]byte(channel), `","reason":"`+reason+"\"}\n\n")
}

func (w *eventWriter) comment() {
	out := w.unwritten()
	*out = append(*out, ":\n\n"...)
}

// add appends a part of a JSON string and then raw text, and writes if that makes a batch.
func (w *eventWriter) add(text []byte, raw string) error {
	out := w.unwritten()
	*out = append(appendEscaped(*out, text), raw...)
	if len(*out) < eventsBatch {
		return nil
	}
	return w.Flush()
}

func (w *eventWriter) Flush() error {
	if w.buffer == nil {
		return nil
	}
	err := w.body.write(*w.buffer)
	*w.buffer = (*w.buffer)[:0]
	eventBuffers.Put(w.buffer)
	w.buffer = nil
	return err
}

func appendEventHead(dst []byte, event string, cursor []byte) []byte {
	dst = append(append(dst, "event: "...), event...)
	dst = append(append(dst, "\nid: "...), cursor...)
	return append(dst, "\ndata: "...)
}

// appendRetry tells an EventSource how long to wait before it comes back: at random, so that a crowd spreads out.
func appendRetry(dst []byte) []byte {
	dst = strconv.AppendInt(append(dst, "retry: "...), 500+rand.Int64N(1500), 10)
	return append(dst, '\n')
}

// appendEscaped appends the inside of a JSON string.
func appendEscaped(dst, text []byte) []byte {
	quoted, _ := json.Marshal(string(text)) // A string cannot fail.
	return append(dst, quoted[1:len(quoted)-1]...)
}

func setStreamHeaders(header http.Header) {
	header.Set("Content-Type", "text/event-stream; charset=utf-8")
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Accel-Buffering", "no") // for nginx
	header.Set("X-Content-Type-Options", "nosniff")
}

// eventBody is a response whose head has been sent. When the stream's context ends, write fails.
type eventBody interface {
	write(events []byte) error
	// await returns when the peer has gone or the context has ended.
	await()
	outlivesHandler() bool
}

// beginBody takes an HTTP/1 connection over, which frees the two goroutines and the buffers that net/http keeps for it.
func beginBody(ctx context.Context, w http.ResponseWriter, r *http.Request) (eventBody, error) {
	setStreamHeaders(w.Header())
	if r.ProtoMajor > 1 {
		return http2Body{ctx, r.Context(), w, http.NewResponseController(w)}, nil
	}
	head := bytes.NewBufferString("HTTP/1.1 200 OK\r\nConnection: close\r\n")
	_ = w.Header().Write(head) // A buffer cannot fail.
	head.WriteString("\r\n")
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	body := socketBody{conn}
	return body, body.write(head.Bytes())
}

type socketBody struct{ conn net.Conn }

func (b socketBody) write(events []byte) error {
	if err := b.conn.SetWriteDeadline(time.Now().Add(writePatience)); err != nil {
		return err
	}
	_, err := b.conn.Write(events)
	return err
}

// await also ends at a byte from the peer, who has nothing more to say.
func (b socketBody) await() { _, _ = b.conn.Read(make([]byte, 1)) }

func (socketBody) outlivesHandler() bool { return true }

type http2Body struct {
	stream, request context.Context
	w               io.Writer
	control         *http.ResponseController
}

func (b http2Body) write(events []byte) error {
	if err := b.control.SetWriteDeadline(time.Now().Add(writePatience)); err != nil {
		return err
	}
	if err := b.stream.Err(); err != nil { // The deadline that await has set may just have been replaced.
		return err
	}
	if _, err := b.w.Write(events); err != nil {
		return err
	}
	return b.control.Flush() // The next keep-alive comes before the deadline.
}

func (b http2Body) await() {
	select {
	case <-b.stream.Done():
	case <-b.request.Done():
	}
	_ = b.control.SetWriteDeadline(time.Now().Add(time.Second)) // Frees a write that is stuck, and lets the stream end cleanly otherwise.
}

func (http2Body) outlivesHandler() bool { return false }
