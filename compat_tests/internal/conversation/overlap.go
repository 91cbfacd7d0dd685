package conversation

import (
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
)

// overlap finds the one kind of delivery that is left open: a client that
// already listens elsewhere may get, from Postgres, notifications committed
// before its own LISTEN was. While recording, it notes every notification that
// commits when a client does not have the channel. If Postgres delivers such a
// one, the proxy need not; if Postgres does not, the proxy must not.
// Payloads must be unique within the case.
type overlap struct {
	channels map[string][]string // by client: what it has committed
	observed int                 // replies of the recording
}

func (p *play) watchOverlap(channels []string) error {
	if p.comparing {
		return nil
	}
	p.overlap = &overlap{channels: map[string][]string{}}
	p.recording.optional = map[delivery]bool{}
	for _, channel := range channels {
		if _, err := p.askPostgres("LISTEN " + channel); err != nil {
			return err
		}
	}
	return nil
}

// observe follows each step of a recording.
func (o *overlap) observe(p *play, actor string) error {
	if o.observed == len(p.recording.replies) {
		return nil // the step only queued messages
	}
	o.observed = len(p.recording.replies)
	heard := p.direct.Replies(&pgproto3.Sync{})
	last, before := p.recording.replies[o.observed-1].messages, maps.Clone(o.channels)
	// A client that has not just read a ReadyForQuery may have notifications waiting, which the question would swallow.
	if client := p.clients[actor]; client != nil && len(last.Only("Z")) > 0 && client.Settled() && client.Status != 'E' {
		reply := askChannels(client)
		if err := reply.Err(); err != nil {
			return err
		}
		o.channels[actor] = reply.Column()
	}
	for _, m := range heard.Only("A") {
		for name := range p.clients {
			// The actor may have gained the channel in this very step, and is then owed what it sent, unless it committed that first.
			owed := slices.Contains(before[name], m.Channel) ||
				name == actor && slices.Contains(o.channels[name], m.Channel) && !commitsThenListens.MatchString(fmt.Sprint(last.Only("C")))
			if !owed {
				p.recording.optional[delivery{name, m.Channel, m.Payload}] = true
			}
		}
	}
	return heard.Err()
}

var commitsThenListens = regexp.MustCompile(`COMMIT.* (LISTEN|DO)\b`)

// askChannels uses names of its own, so that the unnamed statement and portal survive.
func askChannels(client *rawclient.Client) rawclient.Messages {
	const name = "overlap"
	return client.Replies(
		&pgproto3.Parse{Name: name, Query: "SELECT pg_catalog.pg_listening_channels()"},
		&pgproto3.Bind{PreparedStatement: name, DestinationPortal: name},
		&pgproto3.Execute{Portal: name},
		&pgproto3.Close{ObjectType: 'P', Name: name},
		&pgproto3.Close{ObjectType: 'S', Name: name},
		&pgproto3.Sync{})
}
