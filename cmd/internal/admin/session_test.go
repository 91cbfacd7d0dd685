package admin

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

// script is a client that says everything at once and then leaves.
type script struct {
	net.Conn
	input  io.Reader
	output bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)  { return s.input.Read(p) }
func (s *script) Write(p []byte) (int, error) { return s.output.Write(p) }

// play returns the names of the replies that follow the login, with the SQLSTATE of an error and the status of ReadyForQuery.
func play(t testing.TB, input []byte) string {
	console := &Console{
		Clusters: []*monitor.Monitor{{}}, Log: slog.New(slog.DiscardHandler), Admins: func() []string { return []string{"admin"} },
		Settings: func() []config.Setting { return []config.Setting{{Key: "a"}, {Key: "b"}, {Key: "c"}} },
		Reload:   func() ([]string, error) { return nil, nil },
	}
	client := &script{input: bytes.NewReader(input)}
	console.Serve(t.Context(), client, "admin")
	var replies []string
	for reader := pgproto3.NewFrontend(&client.output, nil); ; {
		switch message, err := reader.Receive(); message := message.(type) {
		case nil:
			if !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Fatalf("after %v: %v", replies, err)
			}
			return strings.Join(replies[slices.Index(replies, "Ready:I")+1:], " ")
		case *pgproto3.ErrorResponse:
			replies = append(replies, message.Severity+":"+message.Code)
		case *pgproto3.ReadyForQuery:
			replies = append(replies, fmt.Sprintf("Ready:%c", message.TxStatus))
		default:
			replies = append(replies, reflect.TypeOf(message).Elem().Name())
		}
	}
}

func encodeAll(t testing.TB, messages ...pgproto3.FrontendMessage) (input []byte) {
	for _, message := range messages {
		var err error
		if input, err = message.Encode(input); err != nil {
			t.Fatal(err)
		}
	}
	return input
}

type messages = []pgproto3.FrontendMessage

var conversations = []struct {
	sent messages
	want string
}{
	{messages{&pgproto3.Query{String: "-- ping"}}, "EmptyQueryResponse Ready:I"},
	{messages{&pgproto3.Query{String: "SET; SET A=1"}}, "CommandComplete ERROR:55P02 Ready:I"},
	{messages{&pgproto3.Query{String: "BEGIN; SET application_name = ';'"}, &pgproto3.Query{String: "commit"}}, "CommandComplete CommandComplete Ready:T CommandComplete Ready:I"},
	{messages{&pgproto3.Query{String: "SHOW VERSION; SELECT 1"}}, "ERROR:42601 Ready:I"},
	{
		messages{&pgproto3.Parse{Query: "SHOW CONFIG"}, &pgproto3.Bind{}, &pgproto3.Execute{MaxRows: 2}, &pgproto3.Execute{MaxRows: 2}, &pgproto3.Sync{}},
		"ParseComplete BindComplete DataRow DataRow PortalSuspended DataRow CommandComplete Ready:I",
	},
	{
		messages{&pgproto3.Parse{Name: "s", Query: "RELOAD"}, &pgproto3.Describe{ObjectType: 'S', Name: "s"}, &pgproto3.Flush{}},
		"ParseComplete ParameterDescription NoData",
	},
	{
		messages{&pgproto3.Parse{Name: "s"}, &pgproto3.Close{ObjectType: 'S', Name: "s"}, &pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}, &pgproto3.Sync{}},
		"ParseComplete CloseComplete ERROR:26000 Ready:I",
	},
	{messages{&pgproto3.Parse{Query: "RELOAD; RELOAD"}, &pgproto3.Sync{}, &pgproto3.Execute{}, &pgproto3.Sync{}}, "ERROR:42601 Ready:I ERROR:34000 Ready:I"},
	{messages{&pgproto3.Parse{Query: "SHOW CONFIG"}, &pgproto3.Bind{ResultFormatCodes: []int16{0, 1}}}, "ParseComplete ERROR:08P01"},
	{messages{&pgproto3.CopyDone{}}, "FATAL:08P01"},
	{messages{&pgproto3.Query{String: strings.Repeat(" ", maxMessageBytes)}}, "FATAL:08P01"},
}

func TestConversations(t *testing.T) {
	for i, c := range conversations {
		if got := play(t, encodeAll(t, c.sent...)); got != c.want {
			t.Errorf("conversation %d:\n got %s\nwant %s", i, got, c.want)
		}
	}
}

func TestPreparedStatementsAreBounded(t *testing.T) {
	var sent messages
	for i := range maxPrepared + 1 {
		sent = append(sent, &pgproto3.Parse{Name: fmt.Sprint(i)})
	}
	if got := play(t, encodeAll(t, sent...)); !strings.HasSuffix(got, "ParseComplete ERROR:54000") {
		t.Fatal(got)
	}
}

func TestSplit(t *testing.T) {
	got, err := split("/* a; */ PAUSE My-db;; resume \"a \"\"b\"\";\" -- c;\n'd'")
	if want := [][]string{{"PAUSE", "My-db"}, {"resume", `a "b";`, "d"}}; err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %q, %v", got, err)
	}
	for _, unterminated := range []string{`PAUSE "a`, "PAUSE 'a''", "/* a"} {
		if _, err := split(unterminated); err == nil {
			t.Errorf("accepted %s", unterminated)
		}
	}
}

func TestAveragesCoverTheLastFullPeriod(t *testing.T) {
	var a averages
	start := time.Now()
	a.add(start, nil)
	a.add(start.Add(time.Minute), []report.Database{{Name: "d", Transactions: 5000, TransactionTime: time.Hour}})
	a.add(start.Add(2*time.Minute), []report.Database{{Name: "d", Transactions: 5100}})
	row := a.row(start.Add(160*time.Second), report.Database{Name: "d", Transactions: 5200, TransactionTime: time.Hour + time.Second})
	for name, want := range map[string]string{"total_xact_count": "5200", "avg_xact_count": "2", "avg_xact_time": "5000", "avg_wait_time": "0"} {
		if got := encode(row[slices.Index(views["STATS"].columns, column{name, true})], pgproto3.TextFormat); string(got) != want {
			t.Errorf("%s = %s, want %s", name, got, want)
		}
	}
}

// FuzzSession checks that the replies are well formed, whatever the client sends.
func FuzzSession(f *testing.F) {
	for _, c := range conversations[:len(conversations)-1] {
		f.Add(encodeAll(f, c.sent...))
	}
	// These need a running proxy.
	excluded := []string{"PAUSE", "RESUME", "RECONNECT"}
	for name := range views {
		if name != "CONFIG" && name != "VERSION" {
			excluded = append(excluded, name)
		}
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		upper := strings.ToUpper(string(input))
		if !slices.ContainsFunc(excluded, func(word string) bool { return strings.Contains(upper, word) }) {
			play(t, input)
		}
	})
}
