package rawclient

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgproto3/v2"
)

// Two kinds of Message stand for the lack of one.
const (
	Closed = '.' // the server closed the connection
	Silent = '?' // nothing came within the client's patience
)

// Message is what a client may rely on in one message from the server.
type Message struct {
	Kind byte
	// Text is equal for two messages exactly if they mean the same to a client.
	// It leaves out process ids, table oids and positions in the server's source.
	Text string

	Severity, Code   string   // of an error or notice
	Channel, Payload string   // of a notification
	Values           []string // of a row; NULL is "<null>"
}

func (m Message) String() string { return m.Text }

// Last reports whether no message can follow.
func (m Message) Last() bool { return m.Kind == Closed || m.Kind == Silent }

// Messages is a run of messages, such as the reply to a query.
type Messages []Message

// Only returns the messages of the given kinds.
func (ms Messages) Only(kinds string) Messages {
	return slices.DeleteFunc(slices.Clone(ms), func(m Message) bool { return strings.IndexByte(kinds, m.Kind) < 0 })
}

// Without returns the messages of all other kinds.
func (ms Messages) Without(kinds string) Messages {
	return slices.DeleteFunc(slices.Clone(ms), func(m Message) bool { return strings.IndexByte(kinds, m.Kind) >= 0 })
}

// Err describes the first error, or the end of the connection.
func (ms Messages) Err() error {
	for _, m := range ms {
		if m.Kind == 'E' || m.Last() {
			return fmt.Errorf("%s", m.Text)
		}
	}
	return nil
}

// Column returns the first value of every row.
func (ms Messages) Column() []string {
	var values []string
	for _, row := range ms.Only("D") {
		values = append(values, row.Values[0])
	}
	return values
}

func describe(kind byte, decoded pgproto3.BackendMessage, ownProcessID uint32) Message {
	m := Message{Kind: kind}
	var details string
	switch d := decoded.(type) {
	case *pgproto3.NotificationResponse:
		m.Channel, m.Payload = d.Channel, d.Payload
		sender := "another"
		if d.PID == ownProcessID {
			sender = "itself"
		}
		details = fmt.Sprintf("%q %q from %s", d.Channel, d.Payload, sender)
	case *pgproto3.ErrorResponse:
		m.Severity, m.Code, details = d.Severity, d.Code, describeError(d)
	case *pgproto3.NoticeResponse:
		m.Severity, m.Code, details = d.Severity, d.Code, describeError((*pgproto3.ErrorResponse)(d))
	case *pgproto3.RowDescription:
		for _, f := range d.Fields {
			details += fmt.Sprintf("(%q type %d size %d modifier %d format %d)", f.Name, f.DataTypeOID, f.DataTypeSize, f.TypeModifier, f.Format)
		}
	case *pgproto3.DataRow:
		for _, value := range d.Values {
			if value == nil {
				value = []byte("<null>")
			}
			m.Values = append(m.Values, string(value))
		}
		details = fmt.Sprintf("%q", m.Values)
	case *pgproto3.CommandComplete:
		details = string(d.CommandTag)
	case *pgproto3.ReadyForQuery:
		details = string(d.TxStatus)
	case *pgproto3.ParameterStatus:
		details = fmt.Sprintf("%s=%q", d.Name, d.Value)
	case *pgproto3.CopyData:
		details = fmt.Sprintf("%q", d.Data)
	default:
		details = strings.TrimSuffix(fmt.Sprintf("%v", d)[1:], "{}")
	}
	m.Text = strings.TrimSpace(strings.TrimPrefix(fmt.Sprintf("%T %s", decoded, details), "*pgproto3."))
	return m
}

func describeError(e *pgproto3.ErrorResponse) string {
	text := fmt.Sprintf("%s %s %q", e.Severity, e.Code, e.Message)
	if e.SeverityUnlocalized != e.Severity {
		text += fmt.Sprintf(" unlocalized %q", e.SeverityUnlocalized)
	}
	if e.Position != 0 {
		text += fmt.Sprintf(" at %d", e.Position)
	}
	for _, field := range [][2]string{{"detail", e.Detail}, {"hint", e.Hint}, {"context", e.Where}, {"constraint", e.ConstraintName}} {
		if field[1] != "" {
			text += fmt.Sprintf(" %s %q", field[0], field[1])
		}
	}
	return text
}
