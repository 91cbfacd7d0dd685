package pipeline

import (
	"cmp"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

const (
	end  = "\x00"     // of a string in a message
	zero = "\x00\x00" // a count of parameters or formats
)

// widestRow is the width to which rows are padded, so that no answer can make their reader index too far.
const widestRow = 5

func (p *Pipeline[N]) expectHidden(kind byte, note N, h *Hooks) {
	p.Expect(Request[N]{Kind: kind, Hidden: true, Hooks: h, Note: note})
}

func (p *Pipeline[N]) sendParse(name, sql, types string) { p.Send('P', name, end, sql, end, types) }

// sendBind binds no parameters, and asks for text.
func (p *Pipeline[N]) sendBind(portal, statement string) {
	p.Send('B', portal, end, statement, end+zero+zero+zero)
}

// sendExecute asks for all rows.
func (p *Pipeline[N]) sendExecute(portal string) { p.Send('E', portal, end+zero+zero) }

// SendParse writes a Parse that the client will see answered. Expect must follow.
func (p *Pipeline[N]) SendParse(name, sql, types string) { p.sendParse(name, sql, cmp.Or(types, zero)) }

// SendDescribe is SendParse for a Describe of a statement.
func (p *Pipeline[N]) SendDescribe(name string) { p.Send('D', "S", name, end) }

// SendQuery is SendParse for a simple query.
func (p *Pipeline[N]) SendQuery(sql string) { p.Send('Q', sql, end) }

func (p *Pipeline[N]) closePortal(name string, note N) {
	p.Send('C', "P", name, end)
	p.expectHidden('C', note, nil)
}

// Parse sends a hidden Parse. Types is empty, or the count and list of the message.
func (p *Pipeline[N]) Parse(name, sql, types string, note N, h *Hooks) {
	p.SendParse(name, sql, types)
	p.expectHidden('P', note, h)
}

// Describe sends a hidden Describe of a statement.
func (p *Pipeline[N]) Describe(name string, note N, h *Hooks) {
	p.SendDescribe(name)
	p.expectHidden('D', note, h)
}

// Close sends a hidden Close of a statement, which starts no transaction and cannot fail.
func (p *Pipeline[N]) Close(name string, h *Hooks) {
	var none N
	inBatch := p.inBatch
	p.Send('C', "S", name, end)
	p.expectHidden('C', none, h)
	p.inBatch = inBatch
}

// Sync ends a transaction that only hidden messages were part of.
func (p *Pipeline[N]) Sync() {
	var none N
	p.Send('S')
	p.expectHidden('S', none, nil)
}

// Ask runs statements as one transaction, outside any of the client's. It destroys the unnamed statement.
func (p *Pipeline[N]) Ask(statements []string, done func(rows [][]string, err error)) {
	var (
		none    N
		rows    [][]string
		failure error
	)
	p.SendQuery(strings.Join(statements, ";"))
	p.expectHidden('Q', none, &Hooks{
		Failure: func(err error) { failure = err },
		Reply: func(kind byte, body []byte) {
			switch kind {
			case 'D':
				values, err := row(body)
				rows, failure = append(rows, values), cmp.Or(failure, err)
			case 'Z':
				done(rows, failure)
			}
		},
	})
}

// row returns the values of a DataRow, padded.
func row(body []byte) ([]string, error) {
	var row pgproto3.DataRow
	if err := row.Decode(body); err != nil {
		return make([]string, widestRow), err
	}
	values := make([]string, max(len(row.Values), widestRow))
	for i, value := range row.Values {
		values[i] = string(value)
	}
	return values, nil
}

// Inline runs statements within the client's batch or transaction, which fails with them. They have a
// statement and a portal of their own, so that the client's unnamed ones survive. Each Execute gets the hooks.
func (p *Pipeline[N]) Inline(statements []string, note N, each *Hooks, succeeded func()) {
	name := pgtext.Hidden + "inline"
	for _, sql := range statements {
		p.closePortal(name, note)
		p.Close(name, nil)
		p.Parse(name, sql, "", note, nil)
		p.sendBind(name, name)
		p.expectHidden('B', note, nil)
		p.sendExecute(name)
		p.expectHidden('E', note, each)
	}
	p.closePortal(name, note)
	p.Close(name, Then(succeeded))
}

// Step is one statement of a guard. One with a name is prepared under it, or already was if it has no SQL.
type Step struct{ Name, SQL string }

// Guard sends statements before a client's message, with no Sync in between: if one fails, Postgres skips that
// message. They must leave no transaction open. It destroys the unnamed statement.
func (p *Pipeline[N]) Guard(steps []Step) {
	for _, step := range steps {
		if step.SQL != "" {
			p.sendParse(step.Name, step.SQL, zero)
		}
		p.sendBind("", step.Name)
		p.sendExecute("")
	}
	// A timeout that expires as the last statement commits is raised at the next message, which must not be the client's.
	p.Send('C', "S", end)
	p.Expect(Request[N]{Kind: Guard, Hidden: true})
	p.inBatch = false
}

// Collecting returns hooks that append each row of a reply to rows.
func Collecting(rows *[][]string) *Hooks {
	return &Hooks{Reply: func(kind byte, body []byte) {
		if kind == 'D' {
			values, _ := row(body) // one that is malformed has only empty values
			*rows = append(*rows, values)
		}
	}}
}
