package doctor

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/jobschema"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/proxy"
)

const (
	oldestVersion   = 150000
	deliveryTimeout = 5 * time.Second
	// serviceBackends is about how many connections pgherald opens besides its pools.
	serviceBackends = 5
)

var connectionFixes = map[string]string{
	"28P01": "Correct the password in --upstream, PGPASSWORD or the password file.",
	"28000": "Create the role WITH LOGIN, and let pg_hba.conf admit it from this machine's address.",
	"3D000": "Name an existing database in --upstream; without one, the role's name is taken.",
	"42501": "GRANT CONNECT on the database to the service role.",
	"53300": "Raise max_connections, or close some of the connections in pg_stat_activity.",
	"":      "Check the host, port and sslmode in --upstream, that Postgres runs, and its listen_addresses.",
}

func (e *examination) connect(ctx context.Context) (*pgx.Conn, error) {
	config := e.Upstream.ServiceConfig("")
	// The upstream may be a pooler without prepared statements, which a later check is to find out.
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	return pgx.ConnectConfig(ctx, config)
}

func (e *examination) checkConnection(ctx context.Context) finding {
	// This way of connecting finds the primary, and explains a failure as a client would be told.
	first, err := e.Upstream.ConnectService(ctx, "")
	if err == nil {
		_ = first.Close(ctx) // the socket is closed whatever happens
		e.conn, err = e.connect(ctx)
	}
	if err == nil {
		return ok("role %q in database %q at %s", e.Upstream.ServiceRole(), e.Upstream.ServiceDatabase(), e.Upstream.Primary())
	}
	fix := connectionFixes[""]
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && connectionFixes[refusal.Code] != "" {
		fix = connectionFixes[refusal.Code]
	}
	return failWith(err).fixBy("%s", fix)
}

func (e *examination) checkVersion(ctx context.Context) finding {
	var number int
	var name string
	if err := e.conn.QueryRow(ctx, "SELECT current_setting('server_version_num')::int, current_setting('server_version')").Scan(&number, &name); err != nil {
		return failWith(err)
	}
	if number < oldestVersion {
		return warn("Postgres %s is older than any that pgherald is tested with", name).fixBy("Upgrade to Postgres %d or later.", oldestVersion/10000)
	}
	return ok("Postgres %s", name)
}

func (e *examination) checkUpstreamTLS(context.Context) finding {
	socket := e.conn.PgConn().Conn()
	_, encrypted := socket.(*tls.Conn)
	config := e.Upstream.ServiceConfig("").TLSConfig
	address, isTCP := socket.RemoteAddr().(*net.TCPAddr)
	switch {
	case encrypted && config != nil && !config.InsecureSkipVerify:
		return ok("encrypted, and the server is verified")
	case !isTCP || address.IP.IsLoopback():
		return ok("not needed; Postgres is on this machine")
	case encrypted:
		return warn("encrypted, but the server's name is not verified").fixBy("Add sslmode=verify-full and sslrootcert to --upstream.")
	}
	return warn("queries cross the network in the clear").fixBy("Turn ssl on in Postgres, and add sslmode=verify-full to --upstream.")
}

// checkNotifications sends one from a second connection, which fails behind another transaction pooler.
func (e *examination) checkNotifications(ctx context.Context) finding {
	channel := "pgherald_doctor_" + strings.ToLower(rand.Text())
	listener, err := e.connect(ctx)
	if err != nil {
		return failWith(err)
	}
	defer func() { _ = listener.Close(ctx) }()
	if _, err = listener.Exec(ctx, "LISTEN "+channel); err == nil {
		_, err = e.conn.Exec(ctx, "NOTIFY "+channel)
	}
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code == "25006" {
		return warn("the server is a standby, so clients can only read: %s", refusal.Message).
			fixBy("Name the primary in --upstream, or all hosts, separated by commas, unless that is what you want.")
	} else if err != nil {
		return failWith(err)
	}
	waiting, cancel := context.WithTimeout(ctx, deliveryTimeout)
	defer cancel()
	if _, err := listener.WaitForNotification(waiting); err != nil {
		return fail("a notification did not arrive within %v", deliveryTimeout).fixBy("Point --upstream at Postgres itself, not at another pooler.")
	}
	return ok("LISTEN and NOTIFY work")
}

func (e *examination) checkQueue(ctx context.Context) finding {
	var usage float64
	if err := e.conn.QueryRow(ctx, "SELECT pg_notification_queue_usage()").Scan(&usage); err != nil {
		return failWith(err)
	}
	if usage >= 0.1 {
		return warn("%.0f%% full; when it is full, NOTIFY fails", usage*100).
			fixBy("End the session that listens directly on Postgres and is idle in a transaction; see pg_stat_activity.")
	}
	return ok("%.0f%% full", usage*100)
}

func (e *examination) checkLogins(ctx context.Context) finding {
	if err := e.Auth.Check(ctx); err != nil {
		return failWith(err)
	}
	switch e.AuthMode {
	case auth.Trust:
		return warn("clients are asked for no password").fixBy("Outside development, use --auth scram.")
	case auth.SCRAM:
		// A service role that may not read pg_authid has a file or a query instead, and these roles stay unknown.
		var outdated string
		err := e.conn.QueryRow(ctx, `SELECT coalesce(string_agg(quote_ident(rolname), ', '), '')
			FROM (SELECT rolname FROM pg_authid WHERE rolpassword LIKE 'md5%' ORDER BY 1 LIMIT 10) AS outdated`).Scan(&outdated)
		if err == nil && outdated != "" {
			return warn("these roles have MD5 passwords, which SCRAM cannot use: %s", outdated).
				fixBy("Set their passwords again with password_encryption = scram-sha-256, or use --auth md5.")
		}
	}
	return ok("the service role can look roles up for --auth %s", e.AuthMode)
}

func (e *examination) checkBackends(ctx context.Context) finding {
	var slots int
	if err := e.conn.QueryRow(ctx, "SELECT "+upstream.SlotsSQL).Scan(&slots); err != nil {
		return failWith(err)
	}
	budget := cmp.Or(e.MaxServerConnections, proxy.DefaultBudget(slots))
	share := fmt.Sprintf("Postgres allows %d connections, and pgherald opens at most %d", slots, budget)
	switch pools := (budget - serviceBackends) / e.PoolSize; {
	case budget >= slots:
		return warn("%s, which leaves none for psql and backups", share).fixBy("Lower max_server_connections, or raise max_connections.")
	case pools == 0:
		return warn("%s, too few for a pool of %d and the service connections", share, e.PoolSize).
			fixBy("Lower pool_size, or raise max_server_connections and max_connections.")
	default:
		return ok("%s; full pools of %d that fit: %d", share, e.PoolSize, pools)
	}
}

const notInstalled = "not installed; pgherald migrate installs it, if you want the job queue"

func (e *examination) checkJobSchema(ctx context.Context) finding {
	var usable *bool
	if err := e.conn.QueryRow(ctx, "SELECT has_schema_privilege(to_regnamespace('pgherald'), 'USAGE')").Scan(&usable); err != nil {
		return failWith(err)
	}
	if usable == nil {
		return ok(notInstalled)
	}
	var open int
	if err := e.conn.QueryRow(ctx, "SELECT count(*) FROM ("+jobschema.OpenFunctionsSQL+") functions").Scan(&open); err != nil {
		return failWith(err)
	}
	if open > 0 {
		return fail("PUBLIC may run %d functions that have their owner's rights (SECURITY DEFINER), as after a restore with --no-acl", open).
			fixBy("Run pgherald migrate, which closes them, with --grant for each role that uses the queue.")
	}
	grant := "GRANT USAGE ON SCHEMA pgherald and EXECUTE on its functions to the service role, as pgherald migrate --grant ROLE does."
	if !*usable && !e.JobScheduler {
		return ok("installed, and not used by this process")
	} else if !*usable {
		return fail("the scheduler may not use the schema pgherald").fixBy("%s", grant)
	}
	switch err := jobqueue.CheckSchema(ctx, e.conn); {
	case errors.Is(err, jobqueue.ErrNoSchema):
		return failWith(err).fixBy("Run pgherald migrate.")
	case err != nil:
		return failWith(err).fixBy("%s", grant)
	}
	var mayRun bool
	if err := e.conn.QueryRow(ctx, `SELECT coalesce(bool_and(has_function_privilege(oid, 'EXECUTE')), true) FROM pg_proc
		WHERE pronamespace = 'pgherald'::regnamespace AND proname IN ('_tick', '_sequence')`).Scan(&mayRun); err != nil {
		return failWith(err)
	}
	if e.JobScheduler && !mayRun {
		return fail("the scheduler may not call the functions of the schema pgherald").fixBy("%s", grant)
	}
	var lagging string
	err := e.conn.QueryRow(ctx, "SELECT string_agg(name, ', ') FROM pgherald._lagging_sequences() HAVING count(*) > 0").Scan(&lagging)
	if err == nil { // the service role may lack the right to look
		return fail("a sequence is behind the stored rows, as after a move by logical replication: %s", lagging).
			fixBy("Run pgherald migrate, which sets it.")
	}
	var broken string
	err = e.conn.QueryRow(ctx, "SELECT format('%L does not fire: %s', name, error) FROM pgherald.schedules WHERE error IS NOT NULL LIMIT 1").Scan(&broken)
	if err == nil { // the service role may lack the right to look
		return warn("the schedule %s", broken).fixBy("Schedule it again with a time_zone such as Europe/Berlin.")
	}
	return ok("up to date")
}

func (e *examination) checkRelays(ctx context.Context) finding {
	const idleSlots = " FROM pg_replication_slots WHERE starts_with(slot_name, 'pgherald_') AND NOT active AND NOT pg_is_in_recovery()"
	var level, unused string
	var some bool
	err := e.conn.QueryRow(ctx, "SELECT current_setting('wal_level'), count(*) > 0"+idleSlots).Scan(&level, &some)
	if err == nil && some { // without slots, a server such as Aurora may have no position to give
		err = e.conn.QueryRow(ctx, `SELECT coalesce(string_agg(format('%s (%s)', slot_name,
			CASE wal_status WHEN 'lost' THEN 'invalidated' ELSE pg_size_pretty(pg_current_wal_lsn() - restart_lsn) END), ', '), '')`+idleSlots).Scan(&unused)
	}
	if err != nil {
		return failWith(err)
	}
	if unused != "" {
		return warn("no relay reads these slots, which keep WAL: %s", unused).fixBy("Start their relays, or remove them with pgherald relay drop.")
	}
	return ok("wal_level is %s, and no slot of a relay lies unused", level)
}
