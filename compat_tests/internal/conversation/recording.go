package conversation

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
)

// Recording is what Postgres answered to a case.
type Recording struct {
	replies  []reply
	optional map[delivery]bool // see overlap
}

type reply struct {
	client, line string
	messages     rawclient.Messages
}

type delivery struct{ client, channel, payload string }

// String lists each step with its reply.
func (r *Recording) String() string {
	var text strings.Builder
	for _, reply := range r.replies {
		if len(reply.messages.Only("K")) == 0 {
			fmt.Fprintf(&text, "%.200s\n%s", reply.line, list(reply.messages))
		}
	}
	return text.String()
}

// Difference is a reply by which a client can tell a server from Postgres.
type Difference struct {
	client    string
	want, got rawclient.Messages
}

func (d *Difference) Error() string {
	same := 0
	for same < min(len(d.want), len(d.got)) && d.want[same].Text == d.got[same].Text {
		same++
	}
	from := max(0, same-2)
	return fmt.Sprintf("client %s, from message %d\npostgres:\n%sproxy:\n%s", d.client, from+1, list(d.want[from:]), list(d.got[from:]))
}

func list(messages rawclient.Messages) string {
	const most = 12
	var text strings.Builder
	for _, m := range messages[:min(most, len(messages))] {
		fmt.Fprintf(&text, "    %.300s\n", m.Text)
	}
	if len(messages) > most {
		fmt.Fprintf(&text, "    and %d more\n", len(messages)-most)
	}
	return text.String()
}

func (r *Recording) compare(position int, seen rawclient.Messages) error {
	recorded := r.replies[position]
	want, got := canonical(recorded.messages), canonical(seen)
	want = slices.DeleteFunc(want, func(m rawclient.Message) bool {
		return m.Kind == 'A' && r.optional[delivery{recorded.client, m.Channel, m.Payload}] &&
			!slices.ContainsFunc(got, func(other rawclient.Message) bool { return other.Text == m.Text })
	})
	if slices.EqualFunc(want, got, func(a, b rawclient.Message) bool { return a.Text == b.Text }) {
		return nil
	}
	return &Difference{client: recorded.client, want: want, got: got}
}

// canonical moves notifications and parameter changes to the end: the protocol
// lets them stand anywhere ahead of the step's last ReadyForQuery. Notifications
// keep their order, and so do the changes of one parameter.
func canonical(seen rawclient.Messages) rawclient.Messages {
	parameters := seen.Only("S")
	slices.SortStableFunc(parameters, func(a, b rawclient.Message) int {
		first, _, _ := strings.Cut(a.Text, "=")
		second, _, _ := strings.Cut(b.Text, "=")
		return strings.Compare(first, second)
	})
	return slices.Concat(seen.Without("AS"), seen.Only("A"), parameters)
}
