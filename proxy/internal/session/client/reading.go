package client

import (
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// A standby refuses LISTEN, and the feed has no need of it there. So it is sent UNLISTEN,
// which takes part in the transaction in the same way, and the client gets the tag that it expects.

// ListensOnStandby reports whether a text must be edited so.
func (c *Client) ListensOnStandby(found *sqlscan.Result) bool {
	return c.backend.Login().Standby && found.Has(sqlscan.Listen)
}

func (c *Client) editListens(edits *rewrite.Edits, found *sqlscan.Result) {
	if !c.backend.Login().Standby {
		return
	}
	for _, statement := range found.Statements {
		if statement.Kind == sqlscan.Listen && statement.Via == "" {
			edits.Replace(statement.Start, statement.Start, "UN")
		}
	}
}

// restoreListen returns the CommandComplete that the client would have got for the statement that runs.
func (c *Client) restoreListen(w *Watch, frame []byte) []byte {
	if statement, _ := w.running(); statement.Kind == sqlscan.Listen && w.hiding == 0 && c.backend.Login().Standby {
		return wire.Append(nil, 'C', tags[sqlscan.Listen], end)
	}
	return frame
}
