package scheduler

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// stagedChannel is rung, through the gate, by pgherald.notify and pgherald.publish.
const stagedChannel = "pgherald_staged"

// checkAccess fails unless the schema has the sequencer's step, and this role the right to it.
func (c *session) checkAccess(ctx context.Context) error {
	var allowed bool
	err := c.step(ctx, mayCallSQL("_sequence"), &allowed)
	if err == nil && !allowed {
		return errNoAccess
	}
	return err
}

// mayCallSQL reads the catalogue, since resolving the name would fail without the right to the schema.
func mayCallSQL(function string) string {
	return `SELECT EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
		WHERE n.nspname = 'pgherald' AND p.proname = '` + function + `'
		  AND has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE'))`
}

// sequence delivers one batch if a sender has rung, or may have stayed silent.
func (c *session) sequence(ctx context.Context, look bool) error {
	if !look && !c.mayHaveStaged {
		return nil
	}
	c.mayHaveStaged = false // a ring during the step sets it again
	var delivered int
	var more bool
	err := c.step(ctx, "SELECT delivered, more FROM pgherald._sequence()", &delivered, &more)
	if delivered >= crowdSize {
		// Shutting an open gate would only queue the crowd up at NOTIFY's lock, to learn that it is still there.
		c.shutAt = time.Now().Add(openFor)
	}
	c.mayHaveStaged = c.mayHaveStaged || more
	return err
}

// ChannelStats describes the messages of pgherald.notify and pgherald.publish in one database.
type ChannelStats struct {
	Staged       int64 // committed, and not yet delivered
	OldestStaged time.Duration
	Delivered    int64 // since the schema was installed
}

// ReadChannelStats returns nil if the schema has no channels, or the role no right to their figures.
func ReadChannelStats(ctx context.Context, conn *pgx.Conn) (*ChannelStats, error) {
	var allowed bool
	err := conn.QueryRow(ctx, mayCallSQL("channel_stats")).Scan(&allowed)
	if err != nil || !allowed {
		return nil, err
	}
	rows, _ := conn.Query(ctx, "SELECT staged, oldest_staged, delivered FROM pgherald.channel_stats()") // rows carries the error
	return pgx.CollectOneRow(rows, pgx.RowToAddrOfStructByPos[ChannelStats])
}
