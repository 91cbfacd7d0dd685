package outbox

import (
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// badDelete is the table's refusal to let some row go, as by a foreign key or a trigger.
type badDelete struct{ *pgconn.PgError }

// isPassing lists the failures that trying again can cure, since a trigger may refuse with any other code.
func isPassing(err error) bool {
	return sqlState(err) == lockNotAvailable || slices.Contains([]string{"08", "25", "40", "53", "57", "58", "XX"}, sqlClass(err))
}

func (e *event) deletable() bool { return e.sendable() && e.id != nil && e.kept == "" }

// queueDeleteSent leaves the rows that were set aside, ignored or kept in the table.
func (s *sender) queueDeleteSent(statements *pgx.Batch, events []event) {
	var ids []string
	for i := range events {
		if e := &events[i]; e.deletable() {
			ids = append(ids, string(e.id))
		}
	}
	if len(ids) == 0 {
		return
	}
	statements.Queue(indexScansOnly)
	statements.Queue("SET CONSTRAINTS ALL IMMEDIATE") // or a deferred one would fail the commit
	statements.Queue(usersSearchPath)                 // the table's triggers count on it
	statements.Queue(fmt.Sprintf("DELETE FROM %s WHERE %s OPERATOR(%s.=) ANY ($1::pg_catalog.text[]::%s[])",
		s.table.name, pgx.Identifier{s.settings.IDColumn}.Sanitize(), s.table.idEqualsSchema, s.table.idType), ids,
	).Fn = func(results pgx.BatchResults) error {
		_, err := results.Exec()
		if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && !isPassing(err) {
			return badDelete{pgErr}
		}
		return err
	}
	statements.Queue("SET LOCAL " + safeSearchPath)
}

// keep leaves out the error's message, in which a trigger may quote the payload.
func keep(events []event, cause badDelete) {
	reason := "SQLSTATE " + cause.Code
	if cause.ConstraintName != "" {
		reason += ", constraint " + cause.ConstraintName
	}
	for i := range events {
		if events[i].deletable() {
			events[i].kept = reason
		}
	}
}

func (s *sender) warnOfKept(events []event) {
	var kept []*event
	for i := range events {
		if events[i].kept != "" {
			kept = append(kept, &events[i])
		}
	}
	if len(kept) > 0 {
		s.log.Warn("rows were sent but cannot be deleted, and stay in the table",
			"rows", len(kept), "first_id", fmt.Sprintf("%.80s", kept[0].id), "first_reason", kept[0].kept)
	}
}
