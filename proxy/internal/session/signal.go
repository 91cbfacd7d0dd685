package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/procid"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// signal is a lone pg_cancel_backend or pg_terminate_backend of a client's process id. The proxy finds that
// client, asks Postgres whether the caller may, and signals it. The statement is then forwarded for the shape of its reply.
type signal struct {
	stage signalStage
	role  string // of the client that it is for
	// refusal is the error of a caller who may not.
	refusal error
	// described is set once the client has the columns of a simple query that ends in an error.
	described bool
}

type signalStage uint8

const (
	signalUnasked signalStage = iota
	signalFound
	signalAllowed
	signalSent
	signalLeftToPostgres
	signalRefused
)

// answered follows each of the two calls of Host.Signal.
func (g *signal) answered(role string, found bool) {
	g.role = role
	if found {
		g.stage++
	} else {
		g.stage = signalLeftToPostgres
	}
}

// sendSignal holds those steps.
func (s *forwarder) sendSignal(m *input.Message, found *sqlscan.Result) outcome {
	if found.Count != 1 || !found.Has(sqlscan.CancelBackend, sqlscan.TerminateBackend) || found.Statements[0].Target == 0 {
		return done
	}
	if o := s.drain(); o != done || s.tx.StillAborted() {
		return o
	}
	target, kind := found.Statements[0].Target, wire.SignalCancel
	if found.Has(sqlscan.TerminateBackend) {
		kind = wire.SignalTerminate
	}
	switch own := target == s.client.ProcessID(); {
	case s.signal.stage == signalUnasked:
		s.host.Signal(target, wire.SignalNone)
	case s.signal.stage == signalFound:
		return s.runFor(m, []string{procid.PermissionSQL(kind, s.signal.role)}, func(rows [][]string) { s.takePermission(kind, rows) })
	case s.signal.stage == signalSent || s.signal.stage == signalLeftToPostgres:
		return done
	case (own || s.signal.stage == signalRefused) && m.Kind == 'Q' && !s.signal.described:
		return s.describeSignal(m)
	case s.signal.stage == signalRefused:
		return s.fail(s.signal.refusal)
	case own && kind == wire.SignalCancel:
		return s.fail(errCanceled)
	case own:
		return s.disconnect(Killed, ErrKilled)
	default:
		s.host.Signal(target, kind)
	}
	return s.await(forSignal)
}

func (s *forwarder) takePermission(kind wire.Signal, rows [][]string) {
	s.signal.stage = signalLeftToPostgres
	if len(rows) == 0 {
		return
	}
	if rows[0][0] == procid.Allowed {
		s.signal.stage = signalAllowed
	} else if err := procid.Refusal(kind, rows[0][0], settings.MajorVersion(s.backend.Parameters())); err != nil {
		s.signal.stage, s.signal.refusal = signalRefused, err
	}
}

// describeSignal is the step that sends what Postgres would before the error: the column, and the row of a caller who has hit itself.
func (s *forwarder) describeSignal(m *input.Message) outcome {
	const rowOfTrue = "\x00\x01\x00\x00\x00\x01t"
	text, _, _ := wire.CutString(m.Body())
	s.tx.Begin()
	s.backend.Describe(s.preparer.parseOnce(m, string(text), ""), noteFor(m), &pipeline.Hooks{Reply: func(kind byte, body []byte) {
		if kind != 'T' {
			return
		}
		s.pass(wire.Append(nil, 'T', string(body)))
		if s.signal.stage == signalAllowed {
			s.pass(wire.Append(nil, 'D', rowOfTrue))
		}
	}})
	s.signal.described = true
	return s.drain()
}
