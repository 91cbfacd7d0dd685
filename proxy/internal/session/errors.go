package session

import (
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/wire"
)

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

var errCanceled = wire.Errorf("57014", "canceling statement due to user request")

// ErrKilled is the error of pg_terminate_backend.
var ErrKilled = wire.Errorf("57P01", "terminating connection due to administrator command")

func errSettings(err error) error {
	return wire.Errorf(errorCode(err), "the session's settings can no longer be applied: %s", messageOf(err))
}
