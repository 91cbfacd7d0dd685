package proxy

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
)

// noteLogin takes what a login, or a new backend, has found out about the role, unless the pool has heard something newer.
func (p *rolePool) noteLogin(identity auth.Identity) {
	p.noting.Lock()
	defer p.noting.Unlock()
	old := p.identity.Load()
	if identity.Seen.Before(old.Seen) {
		return
	}
	identity.Secret = cmp.Or(identity.Secret, old.Secret) // a login by trust or certificate has none
	switch p.identity.Store(&identity); {
	case old.Defaults != identity.Defaults || old.LoginTrigger != identity.LoginTrigger:
		p.Retire() // its backends have the defaults of an earlier ALTER ROLE or ALTER DATABASE
	case old.Secret != identity.Secret:
		p.Retry()
	}
}

// newBackendSQL names the server before it reads the catalog, which can fail. The rows differ in their number of columns.
const newBackendSQL = "SHOW search_path; SET LOCAL transaction_isolation = 'read committed'; SELECT " + upstream.StartedSQL + ", NULL, NULL; " +
	auth.SessionDefaultsSQL

// noteDefaults asks a new backend which server it is on, and which defaults it has got. They may
// have been changed since the last login, and be changed back before the next.
func (p *rolePool) noteDefaults(ctx context.Context, conn *upstream.Conn, standby *upstream.Standby) (searchPath string, err error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	found := auth.Identity{Seen: time.Now()}
	frontend := pgproto3.NewFrontend(conn, conn)
	frontend.Send(&pgproto3.Query{String: newBackendSQL})
	for err := frontend.Flush(); ; {
		var message pgproto3.BackendMessage
		if err == nil {
			message, err = frontend.Receive()
		}
		switch message := message.(type) {
		case nil:
			return "", err
		case *pgproto3.DataRow:
			if len(message.Values) == 1 {
				searchPath = string(message.Values[0])
			} else if len(message.Values) == 2 {
				found.Defaults, found.LoginTrigger = string(message.Values[0]), string(message.Values[1]) == "true"
			} else if len(message.Values) == 3 && standby != nil {
				err = standby.Confirm(ctx, string(message.Values[0]))
			} else if len(message.Values) == 3 {
				err = p.database.cluster.Upstream.Identify(conn, string(message.Values[0]))
			}
		case *pgproto3.ParameterStatus:
			conn.Parameters[message.Name] = message.Value
		case *pgproto3.ReadyForQuery:
			// After an error, as for a role that may not read the catalog, logins alone tell. A standby may be behind them.
			if old := p.identity.Load(); standby == nil && found.Defaults != "" && (found.Defaults != old.Defaults || found.LoginTrigger != old.LoginTrigger) {
				p.noteLogin(found)
			}
			return searchPath, nil
		}
	}
}
