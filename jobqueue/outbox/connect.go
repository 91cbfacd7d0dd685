package outbox

import (
	"cmp"
	"context"
	"fmt"
	"hash/fnv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// statementLimit bounds work whose size is bounded, so that a server that has
// vanished without closing the connection is noticed.
const statementLimit = 2 * time.Minute

func connConfig(upstream *pgx.ConnConfig, database, name string) *pgx.ConnConfig {
	config := upstream.Copy()
	config.Database = cmp.Or(database, config.Database)
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, 15*time.Second)
	config.DefaultQueryExecMode = pgx.QueryExecModeCacheStatement
	config.StatementCacheCapacity = 64
	config.OnNotification = nil // in the Config of a live connection, it is that connection's
	if config.RuntimeParams == nil {
		config.RuntimeParams = map[string]string{}
	}
	config.RuntimeParams["application_name"] = "pgherald relay " + name
	if config.ValidateConnect == nil {
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary
	}
	return config
}

// safeSearchPath keeps a function or operator that anyone has put into a schema such as
// public from being chosen for the relay's statements, and run with its rights.
const safeSearchPath = "search_path = pg_catalog, pg_temp"

// usersSearchPath brings back the path that the session began with, until the transaction ends.
const usersSearchPath = "SELECT pg_catalog.set_config('search_path', NULL, true)"

// sessionSettings overrides the defaults of the role and the database that would
// break the relay. The join leaves out what an older server does not know.
//
// A checkpoint must be on disk before the slot hears of it. A SQL_ASCII database
// may hold bytes that are not UTF-8, and converting them would fail the whole
// stream, not one row. Row security is off so that it raises instead of hiding rows.
const sessionSettings = "SET " + safeSearchPath + `;
SELECT set_config(name, value, false) FROM (VALUES
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'local')),
    ('client_encoding', CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END),
    ('row_security', 'off'), ('default_transaction_isolation', 'read committed'),
    ('standard_conforming_strings', 'on'), ('bytea_output', 'hex'), ('DateStyle', 'ISO'), ('TimeZone', 'UTC'),
    ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'),
    ('idle_session_timeout', '0'), ('idle_in_transaction_session_timeout', '0'), ('jit', 'off'),
    ('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3')
) wanted (name, value) JOIN pg_settings USING (name)`

func connect(ctx context.Context, config *pgx.ConnConfig) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Exec(ctx, sessionSettings); err != nil {
		hangUp(conn.PgConn())
		return nil, fmt.Errorf("configure the session: %w", err)
	}
	return conn, nil
}

func hangUp(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_ = conn.Close(ctx) // nothing is unsent, and the socket is closed either way
	select {
	case <-conn.CleanupDone():
	case <-ctx.Done():
	}
}

// tryLead takes the relay's advisory lock if it is free. Waiting for the lock in
// Postgres would hold a snapshot, and so stop vacuum, for as long as a standby lives.
func tryLead(ctx context.Context, conn *pgx.Conn, name string) (leads bool, err error) {
	key := fnv.New64a()
	_, _ = key.Write([]byte("pgherald relay " + name)) // a hash does not fail
	err = conn.QueryRow(ctx, "SELECT pg_try_advisory_lock($1)", int64(key.Sum64())).Scan(&leads)
	return leads, err
}

// objectName names the relay's publication, trigger and channel.
func objectName(relay string) string { return "pgherald_relay_" + relay }

// slotName has the database in it because slots belong to the whole cluster.
func slotName(relay string, database uint32) string {
	return fmt.Sprintf("pgherald_%s_%d", relay, database)
}
