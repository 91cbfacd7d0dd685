// Package procid gives a client a process id that outlives its backends.
//
// A backend's id means nothing once the backend has moved on, so a client is announced one from a
// range that no real process has. This package puts that id into the result of pg_backend_pid(),
// and holds Postgres's rule for who may pass one to pg_cancel_backend or pg_terminate_backend.
package procid

import (
	"encoding/binary"
	"strconv"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

// First is the lowest id of a client.
const First = 1 << 30

// Parse reads a parameter, in either format, that may be a client's id. It returns 0 for any other.
func Parse(value []byte) uint32 {
	var id uint64
	switch len(value) {
	case 4: // four digits would be below First
		id = uint64(binary.BigEndian.Uint32(value))
	case 8:
		id = binary.BigEndian.Uint64(value)
	default:
		id, _ = strconv.ParseUint(string(value), 10, 32) // 0 or too large after an error
	}
	if id < First || id >= 2*First {
		return 0
	}
	return uint32(id)
}

// formats returns an id as text, as an int4 and as an int8.
func formats(id uint32) [3]string {
	wide := string(binary.BigEndian.AppendUint64(nil, uint64(id)))
	return [...]string{strconv.FormatUint(uint64(id), 10), wide[4:], wide}
}

// Replace returns a DataRow, or the start of a long one, with to in place of from in some
// columns. Bit n of left chooses the nth from the left, and bit n of right the nth from the right.
func Replace(frame []byte, left, right uint64, from, to uint32) []byte {
	const start = wire.HeaderSize + 2
	if len(frame) < start {
		return frame
	}
	olds, news := formats(from), formats(to)
	count := int(binary.BigEndian.Uint16(frame[wire.HeaderSize:]))
	out, rest := append([]byte(nil), frame[:start]...), frame[start:]
	for column := 0; column < count && len(rest) >= 4; column++ {
		size := 4 + max(0, int(int32(binary.BigEndian.Uint32(rest))))
		if size > len(rest) {
			break
		}
		field := rest[:size]
		chosen := left>>min(column, 63)&1 != 0 || right>>(count-1-column)&1 != 0
		for i, old := range olds {
			if chosen && string(field[4:]) == old {
				field = append(binary.BigEndian.AppendUint32(nil, uint32(len(news[i]))), news[i]...)
				break
			}
		}
		out, rest = append(out, field...), rest[size:]
	}
	out = append(out, rest...)
	binary.BigEndian.PutUint32(out[1:], binary.BigEndian.Uint32(frame[1:])+uint32(len(out)-len(frame)))
	return out
}

// Succeeded returns the DataRow of a signal that Postgres could not send, as it is for one that it could.
func Succeeded(frame []byte) []byte {
	value := "t"
	if frame[len(frame)-1] == 0 {
		value = "\x01"
	}
	return append(frame[:len(frame)-1:len(frame)-1], value...)
}

// What PermissionSQL returns. For any other answer the statement itself fails or finds nobody.
const (
	Allowed      = "allowed"
	notSuperuser = "superuser"
	notMember    = "member"
)

// PermissionSQL returns the query that applies the rule of pg_signal_backend to a client that logged in as role.
func PermissionSQL(signal wire.Signal, role string) string {
	function := "pg_cancel_backend(int)"
	if signal == wire.SignalTerminate {
		function = "pg_terminate_backend(int,bigint)"
	}
	return "SELECT CASE WHEN NOT pg_catalog.has_function_privilege('pg_catalog." + function + "','EXECUTE') THEN ''" +
		" WHEN target.rolsuper AND NOT caller.rolsuper THEN '" + notSuperuser + "'" +
		" WHEN pg_catalog.pg_has_role(target.oid,'USAGE') OR pg_catalog.pg_has_role('pg_signal_backend','USAGE') THEN '" + Allowed + "'" +
		" ELSE '" + notMember + "' END FROM pg_catalog.pg_roles target, pg_catalog.pg_roles caller" +
		" WHERE target.rolname" + pgtext.Equals + pgtext.Value(role) + " AND caller.rolname" + pgtext.Equals + "CURRENT_USER"
}

// Refusal returns the error that this version of Postgres has for an answer of PermissionSQL, or nil.
func Refusal(signal wire.Signal, answer string, version int) error {
	if answer != notSuperuser && answer != notMember {
		return nil
	}
	verb, done, object, objects := "cancel", "canceled", "query", "queries"
	if signal == wire.SignalTerminate {
		verb, done, object, objects = "terminate", "terminated", "process", "processes"
	}
	switch {
	case version < 16 && answer == notSuperuser:
		return wire.Errorf("42501", "must be a superuser to %s superuser %s", verb, object)
	case version < 16:
		return wire.Errorf("42501", "must be a member of the role whose %s is being %s or member of pg_signal_backend", object, done)
	}
	err := wire.Errorf("42501", "permission denied to %s %s", verb, object)
	err.Detail = "Only roles with the SUPERUSER attribute may " + verb + " " + objects + " of roles with the SUPERUSER attribute."
	if answer == notMember {
		err.Detail = "Only roles with privileges of the role whose " + object + " is being " + done +
			` or with privileges of the "pg_signal_backend" role may ` + verb + " this " + object + "."
	}
	return err
}
