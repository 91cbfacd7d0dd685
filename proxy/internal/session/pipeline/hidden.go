package pipeline

import (
	"slices"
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

func (p *Pipeline[N]) hide(note N, h *Hooks, kind byte, parts ...string) {
	p.Send(kind, parts...)
	p.Expect(Request[N]{Kind: kind, Hidden: true, Hooks: h, Note: note})
}

// Parse sends a hidden Parse. Types is empty, or the count and list of the message.
func (p *Pipeline[N]) Parse(name, sql, types string, note N, h *Hooks) {
	if types == "" {
		types = zero
	}
	p.hide(note, h, 'P', name, end, sql, end, types)
}

// Describe sends a hidden Describe of a statement.
func (p *Pipeline[N]) Describe(name string, note N, h *Hooks) { p.hide(note, h, 'D', "S", name, end) }

// Close sends a hidden Close of a statement, which starts no transaction and cannot fail.
func (p *Pipeline[N]) Close(name string, h *Hooks) {
	var none N
	inBatch := p.inBatch
	p.hide(none, h, 'C', "S", name, end)
	p.inBatch = inBatch
}

// Sync ends a transaction that only hidden messages were part of.
func (p *Pipeline[N]) Sync() {
	var none N
	p.hide(none, nil, 'S')
}

func (p *Pipeline[N]) run(name, sql string, note N, h *Hooks) {
	p.Parse(name, sql, "", note, nil)
	p.hide(note, nil, 'B', name, end, name, end, zero, zero, zero)
	p.hide(note, h, 'E', name, end, zero, zero)
}

// Ask runs statements as one transaction, outside any of the client's. It destroys the unnamed statement.
func (p *Pipeline[N]) Ask(statements []string, done func(rows [][]string, err error)) {
	var (
		none    N
		rows    [][]string
		failure error
	)
	p.hide(none, &Hooks{
		Failure: func(err error) { failure = err },
		Reply: func(kind byte, body []byte) {
			switch kind {
			case 'D':
				var row pgproto3.DataRow
				if err := row.Decode(body); err != nil {
					failure = err
					return
				}
				values := make([]string, max(len(row.Values), widestRow))
				for i, value := range row.Values {
					values[i] = string(value)
				}
				rows = append(rows, values)
			case 'Z':
				done(rows, failure)
			}
		},
	}, 'Q', strings.Join(statements, ";"), end)
}

// Inline runs statements within the client's batch or transaction, which fails with them. They have a
// statement and a portal of their own, so that the client's unnamed ones survive. Each Execute gets the hooks.
func (p *Pipeline[N]) Inline(statements []string, note N, each *Hooks, succeeded func()) {
	name := pgtext.Hidden + "inline"
	for _, sql := range statements {
		p.hide(note, nil, 'C', "P", name, end)
		p.Close(name, nil)
		p.run(name, sql, note, each)
	}
	p.hide(note, nil, 'C', "P", name, end)
	p.Close(name, Then(succeeded))
}

// Guard sends statements ahead of a client's message, with no Sync in between: if one fails, Postgres skips that
// message. The first, unless it is empty, runs by itself and must commit at once, as DISCARD ALL does; the
// others are one transaction. It destroys the unnamed statement. The last message gets the hooks.
func (p *Pipeline[N]) Guard(first string, statements []string, last *Hooks) {
	var none N
	if first != "" {
		p.run("", first, none, nil)
	}
	if len(statements) > 0 {
		begin := "BEGIN"
		if slices.ContainsFunc(statements, func(sql string) bool { return !strings.HasPrefix(sql, "SET ") && !strings.HasPrefix(sql, "RESET ") }) {
			// It may take a snapshot, which the last client's defaults could make wait for other transactions.
			begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
		}
		p.run("", begin, none, nil)
		for _, sql := range statements {
			p.run("", sql, none, nil)
		}
		p.run("", "COMMIT", none, nil)
	}
	// A timeout that expires as the last statement commits is raised at the next message, which must not be the client's.
	p.inBatch = false
	p.Close("", last)
}
