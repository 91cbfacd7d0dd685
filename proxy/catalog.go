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
func (s *Server) newCatalog(database string) *catalog.Reader {
	return catalog.NewReader(catalog.Options{
		Connect: func(ctx context.Context) (*pgconn.PgConn, error) {
			return s.options.Upstream.ConnectService(ctx, database)
		},
		Log: s.log.With("database", database),
		Go:  func(run func(context.Context)) { s.background.Go(func() { run(s.life) }) },
	})
}
