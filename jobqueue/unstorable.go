package jobqueue

import (
	"context"
	"fmt"
	"strings"
	"unicode"
)

// maxJSON is the schema's limit for a result, in bytes of jsonb's own text.
const maxJSON = 1 << 20

// refusesData reports whether Postgres objected to a value: a data exception, or a limit such as the depth of JSON.
func refusesData(err error) bool {
	state := sqlState(err)
	return strings.HasPrefix(state, "22") || strings.HasPrefix(state, "54")
}

// mendResults follows a batch that Postgres refused. It finds the errors and results that the
// database cannot hold, so that they do not hold up the others. If there are none it returns refusal.
func (r *runner) mendResults(ctx context.Context, refusal error) error {
	if _, err := r.conn.Exec(ctx, "ROLLBACK"); err != nil {
		return err
	}
	for _, a := range r.results {
		var size int
		var err error
		switch {
		case a.failure != "":
			if err = r.conn.QueryRow(ctx, "SELECT octet_length($1::text)", a.failure).Scan(&size); refusesData(err) {
				a.failure, refusal = escapeToASCII(a.failure), nil
			}
		case a.result != nil:
			err = r.conn.QueryRow(ctx, "SELECT octet_length((('[' || $1::text || ']')::jsonb->0)::text)", string(a.result)).Scan(&size)
			if refusesData(err) {
				a.loseResult(escapeToASCII(err.Error()))
				refusal = nil
			} else if size > maxJSON {
				a.loseResult(fmt.Sprintf("it must be at most %d bytes of JSON, got %d bytes", maxJSON, size))
				refusal = nil
			}
		}
		if err != nil && !refusesData(err) {
			return err
		}
	}
	return refusal
}

// loseResult fails the job for good: another attempt would repeat its work, and end the same way.
func (a *attempt) loseResult(reason string) {
	a.result = nil
	a.fail(verdictGiveUp, "the handler succeeded, but its result cannot be stored: "+reason)
}

// escapeToASCII returns text that every encoding of Postgres can hold.
func escapeToASCII(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if r <= unicode.MaxASCII {
			escaped.WriteRune(r)
		} else {
			escaped.WriteString(strings.Trim(fmt.Sprintf("%+q", r), "'"))
		}
	}
	return escaped.String()
}
