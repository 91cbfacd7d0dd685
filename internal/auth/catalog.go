package auth

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/puddle/v2"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

const (
	maxLookupConnections = 2
	idleTimeout          = 10 * time.Second // after which such a connection is closed
	statementTimeout     = 5 * time.Second  // after which it is taken for dead
	lookupTimeout        = 15 * time.Second // for a login's look-up: its turn, a dead connection and a new one
)

// sessionSQL spares each look-up its planning, and has names compared as the
// bytes that the client sent, as Postgres does at login.
const sessionSQL = "SET plan_cache_mode = force_generic_plan; SET client_encoding = SQL_ASCII; SET jit = off"

// catalog looks up roles on a few service connections, which it opens on demand.
type catalog struct {
	upstream *upstream.Server
	pool     *puddle.Pool[*lookupConn]
	batcher  *batcher[question, entry]
	reaper   sync.WaitGroup
}

type question struct {
	user, database string
	query          string // fetches the password; "" leaves it out
}

type lookupConn struct {
	*pgconn.PgConn
	host       string
	generation uint64            // of the upstream
	statements map[string]string // names of prepared statements, by question.query
}

func newCatalog(server *upstream.Server, idleTimeout time.Duration) (*catalog, error) {
	c := &catalog{upstream: server}
	var err error
	c.pool, err = puddle.NewPool(&puddle.Config[*lookupConn]{Constructor: c.connect, Destructor: (*lookupConn).close, MaxSize: maxLookupConnections})
	if err != nil {
		return nil, err
	}
	c.batcher = newBatcher(maxLookupConnections, c.answer)
	c.reaper.Go(func() { c.closeIdle(c.batcher.ctx, idleTimeout) })
	return c, nil
}

func (c *catalog) close() {
	c.batcher.close()
	c.reaper.Wait()
	c.pool.Close()
}

func (c *catalog) connect(ctx context.Context) (*lookupConn, error) {
	generation := c.upstream.Generation()
	opened, err := c.upstream.ConnectService(ctx, "")
	if err != nil {
		return nil, err
	}
	conn := &lookupConn{PgConn: opened, host: c.upstream.Primary(), generation: generation, statements: make(map[string]string)}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	if err := conn.Exec(ctx, sessionSQL).Close(); err != nil {
		conn.close()
		return nil, err
	}
	return conn, nil
}

func (c *lookupConn) close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = c.Close(ctx) // the socket is closed whatever happens
}

func (c *catalog) closeIdle(ctx context.Context, timeout time.Duration) {
	tick := time.NewTicker(timeout / 4)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		for _, held := range c.pool.AcquireAllIdle() {
			if held.IdleDuration() >= timeout {
				held.Destroy()
			} else {
				held.ReleaseUnused()
			}
		}
	}
}

func (c *catalog) lookUp(ctx context.Context, q question) (entry, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	found, err := c.batcher.do(ctx, q)
	if err != nil {
		return entry{}, c.explain(err)
	}
	return found, nil
}

// explain keeps the service role's troubles from being taken for the client's own.
func (c *catalog) explain(err error) error {
	cause, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case errors.Is(err, context.DeadlineExceeded) && !refused:
		return wire.Errorf("08006", "could not look up the role: Postgres at %s does not answer", c.upstream.Primary())
	case !refused:
		return wire.Errorf("08006", "could not look up the role in Postgres at %s: %v", c.upstream.Primary(), err)
	case cause.Code == "08006" || cause.Code == "53300" || upstream.IsAway(err):
		return err
	case strings.HasPrefix(cause.Code, "22") || strings.HasPrefix(cause.Code, "P0"):
		// The message may quote what the query has read.
		return wire.Errorf("08004", "pgherald's look-up query failed with SQLSTATE %s; see the log of Postgres", cause.Code)
	}
	refusal := wire.Errorf("08004", "pgherald's service role could not look up the role: %s (SQLSTATE %s)", cause.Message, cause.Code)
	refusal.Hint = "Check the role, password and database of --upstream, and --auth-query."
	if cause.Code == "42501" {
		refusal.Hint = "The service role needs CONNECT on the database of --upstream, and there SELECT (rolname, rolpassword) ON pg_authid " +
			"or the right to run --auth-query. Where verifiers are hidden, use --auth password."
	}
	return refusal
}

func (c *catalog) answer(ctx context.Context, q question) (entry, error) {
	for retried := false; ; retried = true {
		held, err := c.pool.Acquire(ctx)
		if err != nil {
			return entry{}, err
		}
		conn := held.Value()
		if (conn.host != c.upstream.Primary() || conn.generation != c.upstream.Generation()) && !retried {
			c.pool.Reset()
			held.Destroy()
			continue
		}
		found, err := conn.lookUp(ctx, q)
		if !conn.IsClosed() {
			held.Release()
			return found, err
		}
		// What ended this connection has probably ended the other too.
		c.pool.Reset()
		held.Destroy()
		if retried || ctx.Err() != nil {
			return entry{}, err
		}
	}
}

func (c *lookupConn) lookUp(ctx context.Context, q question) (entry, error) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	name, prepared := c.statements[q.query]
	if !prepared {
		name = "pgherald_lookup_" + strconv.Itoa(len(c.statements))
		if _, err := c.Prepare(ctx, name, statementFor(q.query), []uint32{pgtype.TextOID, pgtype.TextOID}); err != nil {
			return entry{}, err
		}
		c.statements[q.query] = name
	}
	// A name that is not valid in the server's encoding is treated as naming nothing.
	found, err := c.execute(ctx, name, q.user, q.database)
	if badEncoding(err) {
		found, err = c.execute(ctx, name, q.user, "")
	}
	if badEncoding(err) {
		return entry{}, nil
	}
	return found, err
}

func badEncoding(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && refusal.Code == "22021"
}

func (c *lookupConn) execute(ctx context.Context, statement, user, database string) (entry, error) {
	seen := time.Now()
	result := c.ExecPrepared(ctx, statement, [][]byte{[]byte(user), append([]byte{}, database...)}, nil, nil).Read()
	if result.Err != nil || len(result.Rows) == 0 {
		return entry{}, result.Err
	}
	row := result.Rows[0]
	if len(row) != 8 {
		return entry{}, fmt.Errorf("the look-up returned %d columns", len(row))
	}
	return entry{
		role: string(row[0]), database: string(row[1]), expired: string(row[2]) == "t",
		defaults: string(row[3]), loginTrigger: string(row[4]) == "true", password: string(row[5]), seen: seen,
		oid: string(row[6]), configStamp: string(row[7]),
	}, nil
}
