package conversation

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
)

// Stage is where cases are played.
type Stage struct {
	Postgres string // its address
	Database string
	Patience time.Duration // for a reply that is due
	// BeforeStep, if set, runs ahead of each step of a client while a case is played on another server than Postgres.
	BeforeStep func() error
}

// Record plays a case on Postgres.
func (s Stage) Record(c Case) (*Recording, error) {
	p := &play{Stage: s, addr: s.Postgres, recording: &Recording{}}
	return p.recording, p.run(c)
}

// Compare plays a case on the server at addr, and returns a *Difference at the
// first reply that departs from the recording.
func (s Stage) Compare(c Case, addr string, want *Recording) error {
	return (&play{Stage: s, addr: addr, recording: want, comparing: true}).run(c)
}

// Rehearse plays a case on the server at addr with BeforeStep, whatever its replies are.
func (s Stage) Rehearse(c Case, addr string) error {
	c.Lines = slices.DeleteFunc(slices.Clone(c.Lines), func(line string) bool {
		return strings.HasPrefix(line, "overlap:") || strings.HasPrefix(line, "until:")
	})
	return (&play{Stage: s, addr: addr, recording: &Recording{}}).run(c)
}

type play struct {
	Stage
	addr      string
	recording *Recording
	comparing bool
	position  int // in the recording, while comparing

	clients map[string]*rawclient.Client
	direct  *rawclient.Client
	overlap *overlap
	// exception is part of what the proxy must say in its next reply, in which it must differ from Postgres.
	exception string
}

func (p *play) run(c Case) error {
	p.clients = map[string]*rawclient.Client{}
	defer p.hangUp()
	for _, line := range c.Lines {
		if err := p.step(parseStep(line, p.Database)); err != nil {
			return fmt.Errorf("at %.200q: %w", line, err)
		}
	}
	return nil
}

func (p *play) hangUp() {
	for _, client := range p.clients {
		client.Close()
	}
	if p.direct != nil {
		p.direct.Close()
	}
}

func (p *play) step(s step) error {
	switch s.who {
	case "direct":
		_, err := p.askPostgres(s.text)
		return err
	case "until":
		return p.until(s.text)
	case "blocked":
		return p.until(`SELECT count(*) = ` + s.text + ` FROM pg_locks l JOIN pg_database d ON d.oid = l.database
			WHERE NOT granted AND datname = current_database()`)
	case "except":
		p.exception = s.text
		return nil
	case "overlap":
		return p.watchOverlap(strings.Fields(s.text))
	}
	if p.addr != p.Postgres && p.BeforeStep != nil {
		if err := p.BeforeStep(); err != nil {
			return err
		}
	}
	for _, name := range s.members() {
		if err := p.act(name, s); err != nil {
			return err
		}
		if p.overlap != nil {
			if err := p.overlap.observe(p, name); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *play) askPostgres(sql string) (reply rawclient.Messages, err error) {
	if p.direct == nil {
		if p.direct, err = rawclient.Connect(p.Postgres, p.Database, p.Patience); err != nil {
			return nil, err
		}
	}
	reply = p.direct.Query(sql)
	return reply, reply.Err()
}

func (p *play) until(sql string) error {
	tick := time.NewTicker(5 * time.Millisecond)
	defer tick.Stop()
	for deadline := time.Now().Add(p.Patience); time.Now().Before(deadline); <-tick.C {
		if reply, err := p.askPostgres(sql); err != nil || slices.Equal(reply.Column(), []string{"t"}) {
			return err
		}
	}
	return errors.New("the condition never held")
}

func (p *play) act(name string, s step) error {
	if s.verb == "connect" {
		return p.connect(name, s, s.parameters())
	}
	if p.clients[name] == nil {
		if err := p.connect(name, s, nil); err != nil {
			return err
		}
	}
	client := p.clients[name]
	switch s.verb {
	case "wait":
		return p.check(name, s, p.await(client))
	case "next":
		count, err := strconv.Atoi(s.argument(0))
		if err != nil {
			return err
		}
		return p.check(name, s, client.Next(count))
	case "end":
		return p.check(name, s, client.Rest())
	case "cancel":
		return rawclient.Cancel(p.addr, client.Key, p.Patience)
	case "message":
		if len(s.argument(0)) != 1 {
			return errors.New("a message's type is one character")
		}
		client.QueueFrame(s.argument(0)[0], []byte(s.text))
		return nil
	case "close", "drop":
		if s.verb == "close" {
			client.Send(&pgproto3.Terminate{})
		}
		client.Close()
		delete(p.clients, name)
		return nil
	}
	s.text = strings.ReplaceAll(s.text, "<<pid>>", strconv.Itoa(int(int32(client.ProcessID()))))
	for other, named := range p.clients {
		s.text = strings.ReplaceAll(s.text, "<<pid:"+other+">>", strconv.Itoa(int(int32(named.ProcessID()))))
	}
	messages, then, err := s.messages()
	if err != nil {
		return err
	}
	client.Queue(messages...)
	switch then {
	case readReplies:
		return p.check(name, s, client.Replies())
	case sendOnly:
		client.Send()
	case keepQueued:
	}
	return nil
}

func (p *play) connect(name string, s step, parameters []string) error {
	if old := p.clients[name]; old != nil {
		old.Close()
	}
	client, err := rawclient.Dial(p.addr, p.Patience)
	if err != nil {
		return err
	}
	p.clients[name] = client
	// Of two values for user or database, the later counts.
	parameters = append([]string{"user", "postgres", "database", p.Database}, parameters...)
	return p.check(name, s, client.Start(rawclient.Version30, parameters...))
}

// await collects what reaches a client that asks for nothing. Postgres signals
// listeners before it acknowledges a commit, so the reply to a ping stands
// behind all that is due. The server under test must deliver as much unprompted,
// and its ping then shows that there is no more.
func (p *play) await(client *rawclient.Client) (seen rawclient.Messages) {
	if p.comparing {
		seen = client.Next(len(p.recording.replies[p.position].messages))
	}
	if seen.Err() != nil || !client.Settled() {
		return seen
	}
	return append(seen, client.Replies(&pgproto3.Sync{}).Without("Z")...)
}

func (p *play) check(name string, s step, seen rawclient.Messages) error {
	if p.comparing {
		p.position++
		difference, exception := p.recording.compare(p.position-1, seen), p.exception
		if exception == "" || len(seen.Only("K")) > 0 {
			return difference
		}
		p.exception = ""
		if difference == nil || !strings.Contains(fmt.Sprint(seen), exception) {
			return fmt.Errorf("expected %s, unlike Postgres, and got:\n%s", exception, list(seen))
		}
		return nil
	}
	if len(seen.Only(string(rawclient.Silent))) > 0 {
		return errors.New("the case hangs on Postgres itself")
	}
	p.recording.replies = append(p.recording.replies, reply{client: name, line: s.line, messages: seen})
	return nil
}
