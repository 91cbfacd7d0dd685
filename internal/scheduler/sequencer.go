package scheduler

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// stagedChannel is rung, through the gate, by pgherald.notify and pgherald.publish.
const stagedChannel = "pgherald_staged"

// sequencer is the part of a session that delivers the channels' messages.
//
// The schema's tick delivers them too, so that they flow under a scheduler that
// may not call _sequence: one of an older release, or one that lacks the grant.
type sequencer struct {
	allowed       bool
	mayHaveStaged bool
}

// checkSequencer finds out whether the schema has the sequencer's step, and this role the right to it.
func (c *session) checkSequencer(ctx context.Context) error {
	if c.sequencer.allowed {
		return nil
	}
	return c.step(ctx, mayCallSQL("_sequence"), &c.sequencer.allowed)
}

// mayCallSQL reads the catalogue, since resolving the name would fail without the right to the schema.
func mayCallSQL(function string) string {
	return `SELECT EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
		WHERE n.nspname = 'pgherald' AND p.proname = '` + function + `'
		  AND has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE'))`
}

// sequence delivers one batch if a sender has rung, or may have stayed silent.
func (c *session) sequence(ctx context.Context, look bool) error {
	if !look && !c.sequencer.mayHaveStaged {
		return nil
	}
	c.sequencer.mayHaveStaged = false // a ring during the step sets it again
	if !c.sequencer.allowed {
		if !look {
			c.tickBy(time.Now())
		}
		return nil
	}
	var delivered int
	var more bool
	err := c.step(ctx, "SELECT delivered, more FROM pgherald._sequence()", &delivered, &more)
	if delivered >= crowdSize {
		// Shutting an open gate would only queue the crowd up at NOTIFY's lock, to learn that it is still there.
		c.shutAt = time.Now().Add(openFor)
	}
	c.sequencer.mayHaveStaged = c.sequencer.mayHaveStaged || more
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
