package wire_test

import (
	"context"
	"errors"
	"io"
	"net"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

const (
	badLayout = "08P01 invalid startup packet layout: expected terminator as last byte"
	noUser    = "28000 no PostgreSQL user name specified in startup packet"
	badLength = "08P01 invalid length of startup packet"
	never     = 1000 // Postgres closes the connection without a word
)

func padded(size int) string {
	short := startup(v30, "user", "postgres", "a.b", "")
	return startup(v30, "user", "postgres", "a.b", strings.Repeat("x", size-len(short)))
}

var startupCases = []struct {
	name, input, want string
	since             int // the first major version of Postgres that answers alike
}{
	{"3.0", plainLogin, "ready", 0},
	{"3.1", startup(v30+1, "user", "postgres"), "ready", 18},
	{"3.2", startup(v30+2, "user", "postgres"), "ready", 18},
	{"3.3", startup(v30+3, "user", "postgres"), `version 3.2, 0 unknown ""; ready`, 18},
	{"3.9999", startup(v30+9999, "user", "postgres", "_pq_.test", ""), `version 3.2, 1 unknown "_pq_.test\x00"; ready`, 18},
	{"3.1 with an option", startup(v30+1, "user", "postgres", "_pq_.a", "1"), `version 3.1, 1 unknown "_pq_.a\x00"; ready`, 18},
	{"protocol options", startup(v30, "_pq_.a", "1", "user", "postgres", "_pq_.b", ""), `version 3.0, 2 unknown "_pq_.a\x00_pq_.b\x00"; ready`, 0},
	{"4.0", startup(4<<16, "user", "postgres"), "0A000 unsupported frontend protocol 4.0: server supports 3.0 to 3.2", 18},
	{"0.0", startup(0, "user", "postgres"), "0A000 unsupported frontend protocol 0.0: server supports 3.0 to 3.2", 18},
	{"unknown request", packet(80877105, ""), "0A000 unsupported frontend protocol 1234.5681: server supports 3.0 to 3.2", 18},
	{"no user", startup(v30, "database", "postgres"), noUser, 0},
	{"empty user", startup(v30, "user", ""), noUser, 0},
	{"no parameters", startup(v30), noUser, 0},
	{"no user after negotiation", startup(v30, "_pq_.a", ""), `version 3.0, 1 unknown "_pq_.a\x00"; ` + noUser, 0},
	{"last user counts", startup(v30, "user", "", "user", "postgres"), "ready", 0},
	{"no body", packet(v30, ""), badLayout, 0},
	{"no terminator", packet(v30, "user\x00postgres\x00"), badLayout, 0},
	{"open name", packet(v30, "user"), badLayout, 0},
	{"open value", packet(v30, "user\x00postgres"), badLayout, 0},
	{"no value", packet(v30, "user\x00postgres\x00a\x00"), badLayout, 0},
	{"bytes after the terminator", packet(v30, "user\x00postgres\x00\x00\x00"), badLayout, 0},
	{"odd terminator", packet(v30, "user\x00postgres\x00x"), "ready", 0},
	{"replication off", startup(v30, "user", "postgres", "replication", "OF"), "ready", 0},
	{"bad replication", startup(v30, "user", "postgres", "replication", "o"),
		`22023 invalid value for parameter "replication": "o" Valid values are: "false", 0, "true", 1, "database".`, 0},
	{"largest packet", padded(10004), "ready", 0},
	{"too large", padded(10005), badLength, never},
	{"too small", "\x00\x00\x00\x07", badLength, never},
	{"negative length", "\xff\xff\xff\xff", badLength, never},
	{"HTTP", "GET / HTTP/1.1\r\n\r\n", badLength, never},
	{"cancel without a key", packet(80877102, ""), "08P01 invalid length of cancel request packet", never},
	{"cancel without a secret", packet(80877102, "1234"), "08P01 invalid length of cancel key in cancel request packet", never},
	{"cancel with a long secret", packet(80877102, strings.Repeat("k", 261)), "08P01 invalid length of cancel key in cancel request packet", never},
}

func TestStartupIsAnsweredAsPostgresDoes(t *testing.T) {
	major := postgresMajor(t)
	for _, c := range startupCases {
		t.Run(c.name, func(t *testing.T) {
			ours := serve(t, nil)
			send(t, ours, c.input)
			if got := replies(ours); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			if major >= c.since {
				postgres := dial(t, "tcp", pgtest.Shared(t).Addr())
				send(t, postgres, c.input)
				if got := replies(postgres); got != c.want {
					t.Errorf("Postgres says %s\nwe say       %s", got, c.want)
				}
			}
		})
	}
}

func TestProtocol2GetsTheOldFormOfError(t *testing.T) {
	for _, conn := range []net.Conn{serve(t, nil), dial(t, "tcp", pgtest.Shared(t).Addr())} {
		send(t, conn, packet(2<<16, ""))
		got, _ := io.ReadAll(conn)
		const start = "EFATAL:  unsupported frontend protocol 2.0: server supports 3.0 to 3."
		if !strings.HasPrefix(string(got), start) || string(got[len(start)+1:]) != "\n\x00" {
			t.Errorf("got %q", got)
		}
	}
}

func TestStartupFields(t *testing.T) {
	long := strings.Repeat("é", 40)
	for input, want := range map[string]wire.Startup{
		startup(v30, "user", "u"):                            {User: "u", Database: "u"},
		startup(v30+1, "user", "u", "database", ""):          {User: "u", Database: "u"},
		startup(v30+2, "user", "u", "database", "d"):         {User: "u", Database: "d", Minor: 2},
		startup(v30+7, "user", long, "database", long+"d"):   {User: long[:63], Database: long[:63], Minor: 2},
		startup(v30, "user", "u", "replication", "Yes"):      {User: "u", Replication: "true"},
		startup(v30, "user", "u", "replication", "database"): {User: "u", Database: "u", Replication: "database"},
		packet(80877102, "pid.key."):                         {CancelKey: []byte("pid.key.")},
		startup(v30, "b", "3", "user", "u", "options", `-c a=1\ 2 --b-c=x=y`, "a", ""): {User: "u", Database: "u",
			Settings: []wire.Setting{{"a", "1 2"}, {"b_c", "x=y"}, {"b", "3"}, {"a", ""}}},
	} {
		if got, err := negotiate(input); err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("%q gives %+v, %v; want %+v", input, got, err, want)
		}
	}
}

// Postgres must end up with the same settings, or the same error, whether it parses the options or we do.
func TestOptionsMeanWhatTheyMeanToPostgres(t *testing.T) {
	session := func(pairs ...string) string {
		conn := dial(t, "tcp", pgtest.Shared(t).Addr())
		defer func() { _ = conn.Close() }()
		send(t, conn, startup(v30, append([]string{"user", "postgres"}, pairs...)...))
		if got := replies(conn); got != "ready" {
			return got
		}
		send(t, conn, string(wire.Append(nil, 'Q', "SELECT name, setting FROM pg_settings WHERE source = 'client'\x00")))
		return replies(conn)
	}
	for _, options := range []string{
		"", " \t\n", "-c work_mem=5MB", "-cwork_mem=5MB -c work_mem=6MB", "--work-mem=5MB\t--lock_timeout=1s\n", "-c lock-timeout=1s",
		`-c search_path=a,\ b`, `-c application_name=a\\b\c\`, "-c application_name=", "-c application_name=a=b-c", `-c application_name='a b'`,
		"-c", "-c work_mem", "--work_mem", "-c work_mem = 1", "-c =1", "-c nonsense=1", "-c user=x", "--replication=database", "--options=-e",
		"--", "-- -e", "-", "stray", "stray -c work_mem=5MB", "stray -x", "-x", `\`,
		"-e", "-es", "-eS 5000", "-S5000", "-O", "-P", "-F", "-i", "-l", "-B 100", "-h x", "-k x", "-N 5", "-p 1", "-W 0", "-S",
		"-fs -fi -fo -fb -ft -fn -fm -f h", "-fx", "-f x", "-tpa -tpl -te", "-tp", "-d 0", "-d 1", "-d 3", "-d 9", "-d x",
		"-b -E -j -n -T -C x -D x -r x -v 1",
	} {
		want := session("options", options)
		var got string
		if parsed, err := negotiate(startup(v30, "user", "postgres", "options", options)); err != nil {
			refusal, _ := errors.AsType[*pgconn.PgError](err)
			got = strings.TrimSpace(refusal.Code + " " + refusal.Message + " " + refusal.Hint)
		} else {
			var pairs []string
			for _, setting := range parsed.Settings {
				pairs = append(pairs, setting.Name, setting.Value)
			}
			got = session(pairs...)
		}
		if got != want {
			t.Errorf("options %q\n got %s\nwant %s", options, got, want)
		}
	}
}

func TestNothingIsReadBeyondThePacket(t *testing.T) {
	for _, first := range []string{plainLogin, packet(80877102, "pid.key.")} {
		for _, slow := range []bool{false, true} {
			input := strings.NewReader(first + "next")
			conn := &memoryConn{input: input}
			if slow {
				conn.input = iotest.OneByteReader(input)
			}
			if _, _, err := wire.Negotiate(t.Context(), conn, nil); err != nil || input.Len() != len("next") {
				t.Errorf("%d bytes are left, %v", input.Len(), err)
			}
		}
	}
}

func TestATruncatedPacketIsNamed(t *testing.T) {
	if _, err := negotiate(""); !errors.Is(err, io.EOF) {
		t.Errorf("a silent client gives %v", err)
	}
	for size := 1; size < len(plainLogin); size++ {
		if _, err := negotiate(plainLogin[:size]); err == nil || !strings.Contains(err.Error(), "incomplete startup packet") {
			t.Errorf("%d bytes give %v", size, err)
		}
	}
}

func TestASilentClientCanBeToldOfItsTimeout(t *testing.T) {
	client, server := net.Pipe()
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	conn, _, err := wire.Negotiate(ctx, server, nil)
	go func() {
		_, _ = conn.Write(wire.AppendError(nil, "FATAL", err))
		_ = conn.Close()
	}()
	if got := replies(client); got != "57014 canceling authentication due to timeout" {
		t.Fatal(got)
	}
}

func FuzzNegotiate(f *testing.F) {
	for _, c := range startupCases {
		f.Add(c.input[:min(len(c.input), 100)])
	}
	f.Add(sslRequest + plainLogin)
	f.Add(startup(v30, "user", "u", "options", `-c a=b\ c --d-e=f -es -d 2 -tpa`))
	f.Fuzz(func(t *testing.T, input string) {
		// Byte by byte, requests for encryption are not taken for pipelined, and lead on.
		for _, reader := range []io.Reader{strings.NewReader(input), iotest.OneByteReader(strings.NewReader(input))} {
			_, got, err := wire.Negotiate(context.Background(), &memoryConn{input: reader}, nil)
			if err != nil {
				if _, told := errors.AsType[*pgconn.PgError](err); !told && !errors.Is(err, io.EOF) {
					t.Fatalf("no SQLSTATE: %v", err)
				}
			} else if got.CancelKey == nil && (got.User == "" || len(got.User) > 63 || len(got.Database) > 63) {
				t.Fatalf("accepted %+v", got)
			}
		}
	})
}

// Whatever options yield can be sent on as parameters, and then means the same.
func FuzzOptions(f *testing.F) {
	f.Add(`-c a=b\ c --d-e=f -es -d 2 -tpa -fs -S 1 --`)
	f.Fuzz(func(t *testing.T, options string) {
		first, err := negotiate(startup(v30, "user", "u", "options", strings.ReplaceAll(options, "\x00", " ")))
		if err != nil {
			return
		}
		pairs := []string{"user", "u"}
		for _, setting := range first.Settings {
			if strings.HasPrefix(setting.Name, "_pq_.") {
				return
			}
			pairs = append(pairs, setting.Name, setting.Value)
		}
		again := startup(v30, pairs...)
		if second, err := negotiate(again); len(again) <= 10004 && (err != nil || !reflect.DeepEqual(first, second)) {
			t.Fatalf("%+v became %+v, %v", first, second, err)
		}
	})
}
