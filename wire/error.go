package wire

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// Errorf makes an error that a client can be sent, with the SQLSTATE code.
func Errorf(code, format string, args ...any) *pgconn.PgError {
	return &pgconn.PgError{Severity: "ERROR", Code: code, Message: fmt.Sprintf(format, args...)}
}

// AppendError appends err as an ErrorResponse of the given severity, or as a
// NoticeResponse if that is WARNING. An error that carries no SQLSTATE is sent
// as 08006, connection_failure.
func AppendError(dst []byte, severity string, err error) []byte {
	var cause *pgconn.PgError
	if !errors.As(err, &cause) {
		cause = Errorf("08006", "%v", err)
	}
	start := len(dst)
	encoded, tooLarge := (&pgproto3.ErrorResponse{
		Severity: severity, SeverityUnlocalized: severity,
		Code: field(cause.Code), Message: field(cause.Message), Detail: field(cause.Detail), Hint: field(cause.Hint),
		Where: field(cause.Where), File: cause.File, Line: cause.Line, Routine: cause.Routine,
	}).Encode(dst)
	if tooLarge != nil {
		return AppendError(dst, severity, Errorf(cause.Code, "%v", tooLarge))
	}
	if severity == "WARNING" {
		encoded[start] = 'N'
	}
	return encoded
}

// field drops zero bytes, which would end the field and start another.
func field(text string) string { return strings.ReplaceAll(text, "\x00", "") }

// HasField reports whether an ErrorResponse or a NoticeResponse has a field, other than its first, with this letter and value.
func HasField(frame []byte, field string) bool {
	return bytes.Contains(frame, []byte("\x00"+field+"\x00"))
}
