package session

import (
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// ask runs statements of the proxy's own as one transaction, outside any of the client's.
func (s *Session) ask(statements []string, answered func(rows [][]string, err error)) outcome {
	s.backend.Ask(statements, answered)
	s.statements.Unnamed.SetOnBackend(false)
	return s.drain()
}

// runFor runs statements that the message m needs, in the client's transaction
// if there is one. If they fail, so does m. The backend must be drained.
func (s *Session) runFor(m *message, statements []string, succeeded func()) outcome {
	if !s.outsideTransaction() {
		s.backend.Inline(statements, m.note(), nil, succeeded)
		s.tx.begun = true
		return s.drain()
	}
	return s.ask(statements, func(_ [][]string, err error) {
		if err != nil {
			s.in.refusal = err
		} else {
			succeeded()
		}
	})
}

// outsideTransaction reports whether the backend, once drained, is between transactions.
func (s *Session) outsideTransaction() bool { return s.tx.status == txIdle && !s.backend.InBatch() }

// stillFailed reports whether the transaction has failed and the open batch has run nothing that could end it.
func (s *Session) stillFailed() bool { return s.tx.status == txFailed && s.tx.batch != batchExecuted }

func decodeError(body []byte) *pgconn.PgError {
	var response pgproto3.ErrorResponse
	_ = response.Decode(body) // the fields that could be read are all there is to tell
	return pgconn.ErrorResponseToPgError(&response)
}

// errorCode returns the SQLSTATE of err, or that of an internal error.
func errorCode(err error) string {
	if coded, ok := errors.AsType[*pgconn.PgError](err); ok && len(coded.Code) == 5 {
		return coded.Code
	}
	return "XX000"
}

// messageOf returns an error's text without the severity and code that PgError adds.
func messageOf(err error) string {
	if coded, ok := errors.AsType[*pgconn.PgError](err); ok {
		return coded.Message
	}
	return err.Error()
}
