package upstream

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/wire"
)

const cancelRequestCode = 1234<<16 | 5678

// Login describes a backend to open.
type Login struct {
	Database, User string
	Secret         Secret
	// Parameters go into the start-up packet, in this order.
	Parameters []wire.Setting
	// Pooled says that a pool counts it against the budget. Any other waits for room.
	Pooled bool
	// Standby, unless nil, is where it goes in place of the primary.
	Standby *Standby
	// Wrap, if set, is applied to the raw socket, below TLS. It is called for
	// each socket that is tried; all but the last are closed.
	Wrap func(net.Conn) net.Conn
}

// Conn is a backend that is ready for a query. It speaks protocol 3.0.
type Conn struct {
	net.Conn   // a *tls.Conn, or what Wrap returned
	ProcessID  uint32
	Parameters map[string]string // from ParameterStatus
	Notices    []byte            // the NoticeResponse messages of the login, up to 1 MiB

	target    *target
	link      *link
	route     int
	peer      net.Addr // the host's name may resolve to another machine next time
	cancelKey []byte   // process id and secret
}

// Close closes the socket.
func (c *Conn) Close() error {
	defer c.Forget()
	return c.Conn.Close()
}

// OnCut is for a caller that has taken the socket over: cut must end the
// connection, whose server is no longer the primary. Forget then stands in for Close.
func (c *Conn) OnCut(cut func()) { c.link.onCut(cut) }

// Host is the address of its server, as the DSN has it.
func (c *Conn) Host() string { return c.link.address }

// Forget says that the connection has been closed.
func (c *Conn) Forget() { c.link.remove() }

// Connect opens a backend and returns after its first ReadyForQuery.
func (s *Server) Connect(ctx context.Context, login Login) (*Conn, error) {
	attempt, err := s.attemptServer(ctx, login)
	if err != nil && attempt != nil && attempt.conn.cancelKey != nil {
		return nil, lateRefusal{err, attempt.conn}
	} else if err != nil {
		return nil, err
	}
	return attempt.conn, nil
}

// lateRefusal is an error behind BackendKeyData, which is where a login event trigger raises one.
type lateRefusal struct {
	error
	conn *Conn
}

func (r lateRefusal) Unwrap() error { return r.error }

// Greeting returns what Postgres had sent until then.
func (r lateRefusal) Greeting() (parameters map[string]string, notices []byte) {
	return r.conn.Parameters, r.conn.Notices
}

// CheckPassword logs in and out again. If pg_hba.conf lets the role in without
// its password, asked is false and nothing was checked. What Postgres holds
// against the session afterwards, such as a connection limit, is no error here.
func (s *Server) CheckPassword(ctx context.Context, login Login) (asked bool, err error) {
	attempt, err := s.attemptServer(ctx, login)
	if err == nil {
		_, _ = attempt.conn.Write(wire.Append(nil, 'X')) // only spares Postgres a line in its log
		_ = attempt.conn.Close()
	} else if attempt == nil || !attempt.accepted || hostFailed(err) {
		return false, err
	}
	return attempt.method != methodNone, nil
}

// attemptServer returns the last attempt, if there was one, with an error too.
func (s *Server) attemptServer(ctx context.Context, login Login) (last *attempt, err error) {
	err = s.onServerOf(ctx, login, func(t *target, h *host) (err error) {
		if !login.Secret.fromCommand {
			last, err = s.attemptHost(ctx, t, h, login)
			return h.explain(err)
		}
		return h.explain(t.withPassword(ctx, func(password string) (err error) {
			resolved := login
			resolved.Secret = Password(password)
			last, err = s.attemptHost(ctx, t, h, resolved)
			return err
		}))
	})
	return last, err
}

func (s *Server) onServerOf(ctx context.Context, login Login, connect func(*target, *host) error) error {
	if login.Standby == nil {
		return s.onPrimary(ctx, connect)
	}
	t := s.target.Load()
	h := t.hostAt(login.Standby.address)
	if h == nil || login.Standby.IsGone() {
		return login.Standby.errGone()
	}
	return connect(t, h)
}

// attemptHost takes the second route, as libpq does, if TLS failed or pg_hba.conf rejects the first.
func (s *Server) attemptHost(ctx context.Context, t *target, h *host, login Login) (*attempt, error) {
	ctx, cancel := context.WithTimeout(ctx, t.config.ConnectTimeout)
	defer cancel()
	var a *attempt
	var failure, rejection error
	for _, route := range h.routes {
		a = &attempt{login: login, policy: &t.config.Config, method: methodNone, conn: &Conn{target: t, route: route}}
		failure = s.track(ctx, a, h)
		refusal, refused := errors.AsType[*pgconn.PgError](failure)
		if failure == nil || a.accepted || refused && refusal.Code != "28000" {
			return a, failure
		}
		if refused && rejection == nil {
			rejection = failure
		}
		if a.conn.peer == nil || ctx.Err() != nil {
			break
		}
	}
	if rejection != nil {
		return a, rejection
	}
	return a, failure
}

// track runs an attempt that can be cut from its first moment.
func (s *Server) track(ctx context.Context, a *attempt, h *host) (err error) {
	ctx, cut := context.WithCancel(ctx)
	defer cut()
	conn := a.conn
	links := &s.links
	if a.login.Standby != nil {
		links = &a.login.Standby.links
	}
	conn.link = links.add(h.address, cut)
	if !a.login.Pooled {
		err = conn.link.reserve(ctx, s.budget)
	}
	if err == nil {
		err = a.run(ctx)
	}
	if err != nil {
		conn.Forget()
		return err
	}
	conn.link.noteLogin(conn.Parameters["in_hot_standby"])
	conn.OnCut(func() { _ = conn.Conn.Close() })
	return nil
}

// errTaken stops pgconn once it has done the part of a connection that dial wants from it.
var errTaken = errors.New("the connection was taken over")

type keptOpen struct{ net.Conn }

func (keptOpen) Close() error { return nil }

// dial opens a socket by the connection's route, to its peer if it has one, and
// secures it. That is left to pgconn, which alone can load the DSN's client certificate.
func (c *Conn) dial(ctx context.Context, wrap func(net.Conn) net.Conn) (conn net.Conn, peer net.Addr, err error) {
	config := c.target.configFor(c.route)
	dial := config.DialFunc
	config.LookupFunc = leaveToDialer
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		if c.peer != nil && network == "tcp" {
			address = c.peer.String()
		}
		raw, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		if peer = raw.RemoteAddr(); wrap != nil {
			raw = wrap(raw)
		}
		return raw, nil
	}
	config.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, secured net.Conn) (net.Conn, error) {
		conn = secured
		return keptOpen{}, errTaken
	}
	if _, err := pgconn.ConnectConfig(ctx, &config.Config); conn == nil {
		return nil, peer, err
	}
	if secured, isTLS := conn.(*tls.Conn); isTLS {
		if err := handshake.Run(ctx, conn, secured.Handshake); err != nil {
			_ = conn.Close()
			return nil, peer, fmt.Errorf("TLS handshake: %w", err)
		}
	}
	return conn, peer, nil
}

// Cancel asks Postgres to cancel what the backend is running. It returns nil
// only once Postgres has closed the request's connection, by when the backend
// has been signalled. It is safe from any goroutine, also after Close.
func (c *Conn) Cancel(ctx context.Context) error {
	if c.link.wasCut.Load() {
		return ErrMoved
	}
	ctx, cancel := context.WithTimeout(ctx, c.target.config.ConnectTimeout)
	defer cancel()
	conn, _, err := c.dial(ctx, nil)
	if err != nil {
		return fmt.Errorf("send cancel request: %w", err)
	}
	defer func() { _ = conn.Close() }()

	request := binary.BigEndian.AppendUint32(nil, uint32(8+len(c.cancelKey)))
	request = append(binary.BigEndian.AppendUint32(request, cancelRequestCode), c.cancelKey...)
	err = handshake.Run(ctx, conn, func() error {
		if _, err := conn.Write(request); err != nil {
			return err
		}
		switch _, err := io.ReadFull(conn, make([]byte, 1)); {
		case err == nil:
			return errors.New("the server answered instead of closing the connection")
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return nil
		default:
			return err
		}
	})
	if err != nil {
		return fmt.Errorf("send cancel request: %w", err)
	}
	return nil
}
