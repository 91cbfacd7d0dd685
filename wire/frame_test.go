package wire_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

func TestAppendAgreesWithPgx(t *testing.T) {
	want, _ := (&pgproto3.ParameterStatus{Name: "a", Value: "b"}).Encode([]byte("before"))
	if got := wire.Append([]byte("before"), 'S', "a\x00", "b\x00"); !bytes.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
}

func TestEveryMessageTypeIsJudgedAsPostgresDoes(t *testing.T) {
	for kind := range 128 {
		conn := dial(t, "tcp", pgtest.Shared(t).Addr())
		send(t, conn, plainLogin)
		replies(conn)
		send(t, conn, string(wire.Append(wire.Append(nil, byte(kind)), 'S')))
		theirs, ours := replies(conn), wire.CheckClientHeader(byte(kind), wire.HeaderSize)
		if refused := strings.Contains(theirs, "invalid frontend message type"); refused != (ours != nil) || refused && theirs != "08P01 "+ours.Error() {
			t.Errorf("type %q: Postgres says %s, we say %v", byte(kind), theirs, ours)
		}
		_ = conn.Close()
	}
}

func TestMessageLengthLimits(t *testing.T) {
	for header, valid := range map[string]bool{
		"S\x00\x00\x00\x04": true, "S\x00\x00\x00\x03": false, "S\x00\x00\x00\x00": false,
		"E\x00\x00\x27\x10": true, "E\x00\x00\x27\x11": false,
		"Q\x3f\xff\xff\xfe": true, "Q\x3f\xff\xff\xff": false, "Q\x7f\xff\xff\xff": false, "Q\x80\x00\x00\x00": false, "Q\xff\xff\xff\xff": false,
	} {
		if err := wire.CheckClientHeader(wire.Header([]byte(header))); (err == nil) != valid {
			t.Errorf("%q: %v", header, err)
		}
	}
}

func decodeError(t *testing.T, message []byte) (byte, pgproto3.ErrorResponse) {
	t.Helper()
	var response pgproto3.ErrorResponse
	kind, size := wire.Header(message)
	if err := response.Decode(message[wire.HeaderSize:]); err != nil || size != len(message) {
		t.Fatalf("%q: %v", message, err)
	}
	return kind, response
}

func TestAppendError(t *testing.T) {
	cause := wire.Errorf("28P01", "no %s", "entry")
	cause.Detail, cause.Hint = "detail", "hint"
	kind, got := decodeError(t, wire.AppendError([]byte("x"), "FATAL", fmt.Errorf("%w: for the log only", cause))[1:])
	if text := fmt.Sprint(string(kind), []string{got.Severity, got.SeverityUnlocalized, got.Code, got.Message, got.Detail, got.Hint}); text != "E[FATAL FATAL 28P01 no entry detail hint]" {
		t.Error(text)
	}
	kind, got = decodeError(t, wire.AppendError([]byte("x"), "WARNING", errors.New("plain"))[1:])
	if kind != 'N' || got.Code != "08006" || got.Message != "plain" {
		t.Errorf("%c %+v", kind, got)
	}
}

// No text can end a field early and so forge another.
func FuzzAppendError(f *testing.F) {
	f.Add("text")
	f.Add("a\x00C00000")
	f.Add("\x00\x00")
	f.Fuzz(func(t *testing.T, text string) {
		cause := wire.Errorf("08P01", "%s", text)
		cause.Detail, cause.Hint = text, text
		_, got := decodeError(t, wire.AppendError(nil, "ERROR", cause))
		if got.Code != "08P01" || got.Detail != got.Message || got.Hint != got.Message || !strings.Contains(text, "\x00") && got.Message != text {
			t.Fatalf("%+v", got)
		}
	})
}

// A stream cut into messages by Header is rebuilt by Append, and a body by CutString.
func FuzzFraming(f *testing.F) {
	f.Add([]byte("Q\x00\x00\x00\x06a\x00S\x00\x00\x00\x04B\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for len(stream) >= wire.HeaderSize {
			kind, size := wire.Header(stream)
			if wire.CheckClientHeader(kind, size) != nil || size > len(stream) {
				return
			}
			text, rest, found := wire.CutString(stream[wire.HeaderSize:size])
			parts := []string{string(rest)}
			if found {
				parts = []string{string(text), "\x00", string(rest)}
			}
			if got := wire.Append(nil, kind, parts...); !bytes.Equal(got, stream[:size]) || bytes.IndexByte(text, 0) >= 0 {
				t.Fatalf("%q became %q", stream[:size], got)
			}
			stream = stream[size:]
		}
	})
}

func FuzzProxyHeader(f *testing.F) {
	f.Add([]byte("PROXY TCP4 192.0.2.7 192.0.2.1 4711 6432\r\n"))
	f.Add([]byte("\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c\xc0\x00\x02\x08\xc0\x00\x02\x01\x12\x69\x19\x20"))
	f.Fuzz(func(t *testing.T, data []byte) {
		near, far := net.Pipe()
		go func() {
			_, _ = far.Write(data)
			_ = far.Close()
		}()
		defer func() { _ = near.Close() }()
		if conn, _ := wire.ReadProxyHeader(t.Context(), near); conn.RemoteAddr() == nil {
			t.Error("the connection has no address")
		}
	})
}
