package session

import (
	"encoding/hex"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// end terminates a string in a message; noParameters is a count of zero.
const (
	end          = "\x00"
	noParameters = "\x00\x00"
)

// widestRow is the width to which rows are padded, so that no answer can make their reader index too far.
const widestRow = 5

// ask runs statements of the proxy's own as one transaction, outside any of the client's.
func (s *Session) ask(statements []string, done func(rows [][]string, err error)) {
	var (
		rows    [][]string
		failure error
	)
	b := s.backend
	b.send('Q', strings.Join(statements, ";"), end)
	b.unnamedInStep = false
	b.expect(expectation{kind: 'Q', hidden: true, hooks: &hooks{
		failure: func(err error) { failure = err },
		reply: func(kind byte, body []byte) {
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
	}})
	s.hold = holdAll
}

// unhindered starts a transaction of ours, for which the client's timeout and isolation level must not hold.
var unhindered = []string{"SET LOCAL statement_timeout TO 0", "SET LOCAL transaction_isolation TO 'read committed'"}

func (s *Session) askQuietly(query string, done func(rows [][]string, err error)) {
	s.ask(slices.Concat(unhindered, []string{"SET LOCAL search_path TO pg_catalog", query}), done)
}

// outsideTransaction reports whether the backend, once drained, is between transactions.
func (s *Session) outsideTransaction() bool { return s.status == idle && !s.backend.inBatch }

// stillFailed reports whether the transaction has failed and the open batch has run nothing that could end it.
func (s *Session) stillFailed() bool { return s.status == failed && !s.executedInBatch }

// runFor runs statements that the message m needs, in the client's transaction
// if there is one. If they fail, so does m. The backend must be drained.
func (s *Session) runFor(m *message, statements []string, succeeded func()) {
	if !s.outsideTransaction() {
		s.runInline(m, statements, succeeded)
		return
	}
	s.ask(statements, func(_ [][]string, err error) {
		if err != nil {
			s.refusal = err
		} else {
			succeeded()
		}
	})
}

// runInline uses a statement and a portal of its own, so that the client's unnamed ones survive.
func (s *Session) runInline(m *message, statements []string, succeeded func()) {
	s.runInlineWith(m, statements, nil, succeeded)
}

// runInlineWith gives each Execute the hooks.
func (s *Session) runInlineWith(m *message, statements []string, h *hooks, succeeded func()) {
	b, name := s.backend, hiddenPrefix+"inline"
	for _, sql := range statements {
		b.send('C', "P", name, end)
		b.expect(expectation{kind: 'C', hidden: true})
		b.closeStatement(name, nil)
		b.send('P', name, end, sql, end, noParameters)
		b.expect(m.helper('P', nil))
		b.send('B', name, end, name, end, noParameters, noParameters, noParameters)
		b.expect(m.helper('B', nil))
		b.send('E', name, end, "\x00\x00\x00\x00")
		b.expect(m.helper('E', h))
	}
	b.send('C', "P", name, end)
	b.expect(expectation{kind: 'C', hidden: true})
	b.closeStatement(name, &hooks{reply: func(byte, []byte) { succeeded() }})
	s.busy = true
	s.drain()
}

// helper is the expectation of a hidden message without which m cannot succeed.
func (m *message) helper(kind byte, h *hooks) expectation {
	return expectation{kind: kind, hidden: true, forQuery: m.isQuery(), hooks: h}
}

func decodeError(body []byte) *pgconn.PgError {
	var response pgproto3.ErrorResponse
	_ = response.Decode(body) // the fields that could be read are all there is to tell
	return pgconn.ErrorResponseToPgError(&response)
}

func isASCII[T string | []byte](text T) bool {
	for i := range len(text) {
		if text[i] >= 0x80 {
			return false
		}
	}
	return true
}

func quoteName(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

var literalEscapes = strings.NewReplacer(`\`, `\\`, `'`, `''`)

// textValue is an expression for text in the server's encoding. The expression
// is ASCII and means the same under all settings; for ASCII text it is a literal.
func textValue(text string) string {
	if isASCII(text) {
		return "E'" + literalEscapes.Replace(text) + "'"
	}
	return "pg_catalog.convert_from(pg_catalog.decode('" + hex.EncodeToString([]byte(text)) + "','hex'),'SQL_ASCII')"
}

// hexOf is an expression that carries text past any client_encoding; fromHex reads its value.
func hexOf(expression string) string {
	return "pg_catalog.encode(pg_catalog.convert_to(" + expression + ",'SQL_ASCII'),'hex')"
}

func fromHex(text string) string {
	decoded, _ := hex.DecodeString(text) // Postgres encoded it
	return string(decoded)
}
