package procid

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

const (
	null = "NULL"
	// A backend's id and a client's, as text and as an int4.
	backendID, backendText, backendInt = 258, "258", "\x00\x00\x01\x02"
	clientID, clientText, clientInt    = First + 1, "1073741825", "\x40\x00\x00\x01"
	widening                           = "\x00\x00\x00\x00" // makes an int8 of an int4
)

func row(values ...string) []byte {
	body := binary.BigEndian.AppendUint16(nil, uint16(len(values)))
	for _, value := range values {
		if value == null {
			body = append(body, "\xff\xff\xff\xff"...)
		} else {
			body = append(binary.BigEndian.AppendUint32(body, uint32(len(value))), value...)
		}
	}
	return wire.Append(nil, 'D', string(body))
}

func TestParse(t *testing.T) {
	for value, want := range map[string]uint32{
		clientText: clientID, clientInt: clientID, widening + clientInt: clientID, "1073741824": First, "2147483647": 2*First - 1,
		backendText: 0, backendInt: 0, "1073741823": 0, "2147483648": 0, "99999999999": 0, "-1073741825": 0, "": 0, clientInt + clientInt: 0,
	} {
		if got := Parse([]byte(value)); got != want {
			t.Errorf("%q: %d, want %d", value, got, want)
		}
	}
}

func TestReplace(t *testing.T) {
	for name, c := range map[string]struct {
		left, right uint64
		row, want   []byte
	}{
		"text":           {1, 0, row(backendText), row(clientText)},
		"binary":         {3, 0, row(backendInt, widening+backendInt), row(clientInt, widening+clientInt)},
		"from the left":  {2, 0, row(backendText, backendText, backendText), row(backendText, clientText, backendText)},
		"from the right": {0, 1, row(backendText, null, backendText), row(backendText, null, clientText)},
		"other values":   {7, 0, row("2580", null, ""), row("2580", null, "")},
	} {
		if got := Replace(c.row, c.left, c.right, backendID, clientID); !bytes.Equal(got, c.want) {
			t.Errorf("%s: %q, want %q", name, got, c.want)
		}
	}
}

func TestSucceeded(t *testing.T) {
	for value, want := range map[string]string{"f": "t", "\x00": "\x01"} {
		if got := Succeeded(row(value)); !bytes.Equal(got, row(want)) {
			t.Errorf("%q: %q", value, got)
		}
	}
}

func TestRefusal(t *testing.T) {
	for _, c := range []struct {
		signal  wire.Signal
		answer  string
		version int
		want    string
	}{
		{wire.SignalCancel, Allowed, 15, ""},
		{wire.SignalCancel, "", 18, ""},
		{wire.SignalCancel, notSuperuser, 15, "must be a superuser to cancel superuser query"},
		{wire.SignalTerminate, notMember, 15, "must be a member of the role whose process is being terminated or member of pg_signal_backend"},
		{wire.SignalTerminate, notSuperuser, 16, "permission denied to terminate process"},
	} {
		got := ""
		if err, refused := errors.AsType[*pgconn.PgError](Refusal(c.signal, c.answer, c.version)); refused {
			got = err.Message
		}
		if got != c.want {
			t.Errorf("%+v: %q", c, got)
		}
	}
}

// Wherever a row is cut, the result and the rest are a row of the size that its header gives. No bytes make Replace panic.
func FuzzReplace(f *testing.F) {
	f.Add(backendText, backendInt, uint64(1), uint64(1), uint16(100))
	f.Add(backendText, "a long value", uint64(3), uint64(0), uint16(20))
	f.Add(null, "D\x00\x00\x00\x0a\xff\xff\x7f\xff\xff\xff", uint64(0), ^uint64(0), uint16(9))
	f.Fuzz(func(t *testing.T, first, second string, left, right uint64, cut uint16) {
		Replace([]byte(second), left, right, backendID, clientID)

		whole := row(first, second)
		at := min(int(cut), len(whole))
		got := append(Replace(bytes.Clone(whole[:at]), left, right, backendID, clientID), whole[at:]...)

		replaced := map[string]string{backendText: clientText, backendInt: clientInt, widening + backendInt: widening + clientInt}
		if value, isID := replaced[first]; isID && (left&1 != 0 || right&2 != 0) && at >= len(row(first)) {
			first = value
		}
		if value, isID := replaced[second]; isID && (left&2 != 0 || right&1 != 0) && at == len(whole) {
			second = value
		}
		if want := row(first, second); !bytes.Equal(got, want) {
			t.Errorf("%q, want %q", got, want)
		}
	})
}
