package jobtrust

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// checkLasts is how long a connection goes by a check, which takes Postgres a few milliseconds.
const checkLasts = time.Second

const verdictKey = "jobtrust"

// verdict is a check that a connection has passed.
type verdict struct {
	checked time.Time
	check   func(context.Context) error
}

func verdictOf(conn *pgconn.PgConn) *verdict { return conn.CustomData()[verdictKey].(*verdict) }

func (v *verdict) renew(ctx context.Context) error {
	v.checked = time.Now()
	return v.check(ctx)
}

// rechecker is a tracer because that is the one hook that pgx calls before each statement. A tracer cannot
// return an error, so it closes the connection: the statement fails unsent, and the next connection gets the Refusal.
type rechecker struct{}

func (rechecker) recheck(ctx context.Context, conn *pgconn.PgConn) context.Context {
	v := verdictOf(conn)
	due := time.Since(v.checked) >= checkLasts && conn.TxStatus() == 'I' && !conn.IsBusy()
	if due && v.renew(ctx) != nil {
		_ = conn.Close(ctx) // the socket is closed either way
	}
	return ctx
}

func (r rechecker) TraceQueryStart(ctx context.Context, conn *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return r.recheck(ctx, conn.PgConn())
}

func (r rechecker) TraceBatchStart(ctx context.Context, conn *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return r.recheck(ctx, conn.PgConn())
}

func (rechecker) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (rechecker) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (rechecker) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}
