package proxy

import (
	"context"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
)

// isolation says how the pool keeps its clients apart at present.
func (p *rolePool) isolation() string {
	switch {
	case p.shared.Strict.Load():
		return strictIsolation
	case p.database.catalog.Peek().State == catalog.Unsure:
		return "unsure"
	}
	return standardIsolation
}

// newCatalog returns the reader of a database's functions. Only clients start it, and Run waits for those first.
func (c *cluster) newCatalog(database string) *catalog.Reader {
	s := c.server
	return catalog.NewReader(catalog.Options{
		Connect: func(ctx context.Context) (*pgconn.PgConn, error) {
			return c.Upstream.ConnectService(ctx, database)
		},
		Log: c.log.With("database", database),
		Go:  func(run func(context.Context)) { s.background.Go(func() { run(s.life) }) },
	})
}
