package session

import (
	"encoding/binary"
	"maps"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/wire"
)

// This file is the protocol of a small Postgres in memory, and sql_test.go is its SQL. compat_tests has the real one.

type notification struct {
	sender           uint32
	channel, payload string
}

func (n notification) frame(dst []byte) []byte {
	return wire.Append(dst, 'A', string(binary.BigEndian.AppendUint32(nil, n.sender)), n.channel, end, n.payload, end)
}

type cluster struct {
	log       []notification
	processes []*process
	// sleeps has pg_sleep wait for a cancel request. Otherwise it behaves as if one had come at once.
	sleeps bool
}

func (c *cluster) publish(n notification) {
	c.log = append(c.log, n)
	for _, p := range c.processes {
		if p.channels[n.channel] || p.whenIdle[n.channel] {
			p.queue = append(p.queue, n)
		}
	}
}

func (c *cluster) connect(id uint32, startup map[string]string) *process {
	p := &process{
		cluster: c, id: id, status: 'I', startup: startup, reported: startup["application_name"],
		channels: map[string]bool{}, settings: map[string]string{}, statements: map[string]string{}, portals: map[string]string{},
	}
	c.processes = append(c.processes, p)
	return p
}

// process keeps a copy of the transaction's state for each savepoint, unlike the code under test.
type process struct {
	cluster  *cluster
	id       uint32
	in, out  []byte
	status   byte
	skipping bool
	// interrupted is set by a cancel request, and fails the next statement.
	interrupted bool
	dead        bool

	statements, portals map[string]string // their SQL
	startup, settings   map[string]string
	reported            string // application_name, as last sent
	channels, whenIdle  map[string]bool
	queue               []notification
	work                *work
	savepoints          []work
}

func (p *process) send(kind byte, parts ...string) { p.out = wire.Append(p.out, kind, parts...) }

func (p *process) row(values ...string) {
	body := binary.BigEndian.AppendUint16(nil, uint16(len(values)))
	for _, value := range values {
		body = append(binary.BigEndian.AppendUint32(body, uint32(len(value))), value...)
	}
	p.send('D', string(body))
}

// cancel is lost on a process that has nothing to do, as on Postgres.
func (p *process) cancel() { p.interrupted = len(p.in) > 0 }

// die ends the process, with or without the last words of pg_terminate_backend.
func (p *process) die(lastWords bool) {
	if lastWords {
		p.send('E', "SFATAL", end, "VFATAL", end, "C57P01", end, end)
	}
	p.dead = true
	p.channels, p.whenIdle, p.queue = nil, nil, nil
}

// canStep reports whether a whole message has come that would not sleep.
func (p *process) canStep() bool {
	if p.dead || len(p.in) < wire.HeaderSize {
		return false
	}
	_, size := wire.Header(p.in)
	if len(p.in) < size {
		return false
	}
	sleeps := p.cluster.sleeps && strings.HasPrefix(string(p.in[wire.HeaderSize:size]), sleepSQL)
	return !sleeps || p.interrupted || p.skipping
}

// step handles one message.
func (p *process) step() {
	kind, size := wire.Header(p.in)
	fields := strings.Split(string(p.in[wire.HeaderSize:size])+end, end)
	p.in = p.in[size:]
	switch {
	case kind == 'S':
		p.ready()
	case p.skipping:
	case kind == 'Q' || kind == 'F':
		delete(p.statements, "")
		for sql := range strings.SplitSeq(strings.ReplaceAll(fields[0], "; END", ""), ";") {
			if !p.run(sql) {
				break
			}
		}
		p.ready()
	default:
		p.skipping = !p.extended(kind, fields[0], fields[1])
	}
}

// extended takes the first two strings of a message, and reports whether it has succeeded.
func (p *process) extended(kind byte, name, second string) bool {
	switch kind {
	case 'P':
		return p.parse(name, strings.ReplaceAll(second, "; END", ""))
	case 'B':
		return p.bind(name, second)
	case 'E':
		sql, found := p.portals[name]
		if !found {
			return p.fail("34000")
		}
		return p.run(sql)
	case 'C':
		if statement, is := strings.CutPrefix(name, "S"); is {
			delete(p.statements, statement)
		}
		p.send('3')
	case 'D':
		if statement, is := strings.CutPrefix(name, "S"); is {
			return p.describe(statement)
		}
		p.send('n')
	}
	return true
}

func (p *process) describe(statement string) bool {
	sql, found := p.statements[statement]
	returnsRows := strings.HasPrefix(sql, "SELECT") || strings.HasPrefix(sql, "SHOW")
	switch {
	case !found:
		return p.fail("26000")
	case returnsRows && p.status == 'E':
		return p.fail("25P02")
	}
	p.send('t', zero)
	if returnsRows {
		p.out, _ = (&pgproto3.RowDescription{Fields: []pgproto3.FieldDescription{{Name: []byte("column")}}}).Encode(p.out) // it is short
	} else {
		p.send('n')
	}
	return true
}

// refuses reports whether an aborted transaction keeps a statement from being parsed, bound or run.
func (p *process) refuses(sql string) bool {
	return p.status == 'E' && sql != "" && !strings.HasPrefix(sql, "ROLLBACK") && !strings.HasPrefix(sql, "COMMIT")
}

func (p *process) parse(name, sql string) bool {
	if name == "" {
		delete(p.statements, "")
	}
	switch _, exists := p.statements[name]; {
	case strings.HasPrefix(sql, "pgherald "):
		return p.fail("42601")
	case p.refuses(sql):
		return p.fail("25P02")
	case exists:
		return p.fail("42P05")
	}
	p.statements[name] = sql
	p.send('1')
	return true
}

func (p *process) bind(portal, statement string) bool {
	sql, found := p.statements[statement]
	switch {
	case !found:
		return p.fail("26000")
	case p.refuses(sql):
		return p.fail("25P02")
	}
	p.portals[portal] = sql
	p.send('2')
	return true
}

func (p *process) ready() {
	p.skipping, p.interrupted = false, false
	if p.status == 'I' {
		p.end(true)
		p.deliver()
	}
	if name := p.show("application_name"); name != p.reported {
		p.reported = name
		p.send('S', "application_name", end, name, end)
	}
	p.send('Z', string(p.status))
}

func (p *process) deliver() {
	for _, n := range p.queue {
		if p.channels[n.channel] {
			p.out = n.frame(p.out)
		}
	}
	p.queue, p.whenIdle = nil, maps.Clone(p.channels)
}

func (p *process) end(commit bool) {
	if commit && p.work != nil {
		p.channels, p.settings = p.work.channels, p.work.settings
		if len(p.channels) == 0 {
			p.queue, p.whenIdle = nil, nil
		}
		for _, n := range p.work.notes {
			p.cluster.publish(n)
		}
	}
	p.status, p.work, p.savepoints = 'I', nil, nil
	clear(p.portals)
}

func (p *process) fail(code string) bool {
	p.send('E', "SERROR", end, "C", code, end, end)
	if p.status == 'I' {
		p.end(false)
	} else {
		p.status = 'E'
	}
	return false
}
