package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"
	"unique"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/netloop"
	"github.com/pgherald/pgherald/proxy/internal/session"
	sessionclient "github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/wire"
)

const (
	consoleDatabase = "pgherald"
	// spareConnections is room beyond MaxClients for cancel requests, the console and polite refusals.
	spareConnections = 256
	// lastWords bounds the wait for a client to take an error.
	lastWords = time.Second
)

// identity is what is known of a connection from its login.
type identity struct {
	cluster        *cluster // nil until the client has named its database
	database, user string   // database is the name in Postgres
	alias          string   // the name that the client gave it
	reads          bool     // its transactions go to standbys
	remote, local  net.Addr
	tls            uint16 // the version, or 0
	connected      time.Time
	seated         bool // it counts among the clients of its role and its database
	role           upstream.Role
	proof          unique.Handle[auth.Proof] // most clients of a role have the same
}

func tlsVersion(conn net.Conn) uint16 {
	if secured, ok := conn.(*tls.Conn); ok {
		return secured.ConnectionState().Version
	}
	return 0
}

func (s *Server) accept(listener net.Listener) {
	for pause := time.Duration(0); ; {
		conn, err := s.descriptors.Accept(s.accepting, listener)
		if errors.Is(err, net.ErrClosed) || err != nil && s.accepting.Err() != nil {
			return
		}
		if err != nil {
			// Most likely there are no descriptors left, and a client that leaves will free one.
			if pause == 0 {
				s.log.Error("cannot accept connections", "error", err)
			}
			pause = min(2*pause+time.Millisecond, 100*time.Millisecond)
			time.Sleep(pause)
			continue
		}
		pause = 0
		s.connections.Add(1)
		if s.count(&s.accepted, s.maxClientsOfCluster()*len(s.clusters)+spareConnections) {
			go s.serve(conn)
			continue
		}
		// A new socket has room for one message, so this does not block.
		_, _ = conn.Write(wire.AppendError(nil, "FATAL", s.errTooManyClients()))
		_ = conn.Close()
		s.descriptors.Release()
		s.disconnected(tooManyClients, s.errTooManyClients(), &identity{remote: conn.RemoteAddr()})
		s.connections.Done()
	}
}

// maxClientsOfCluster is counted by each cluster for itself, so that clients which wait for one keep none from another.
func (s *Server) maxClientsOfCluster() int {
	most := s.settings.Load().MaxClients
	if len(s.clusters) == 1 {
		return most // the next client can wait for a descriptor
	}
	return min(most, max(1, s.descriptors.Limit()/len(s.clusters)))
}

func (s *Server) errTooManyClients() error {
	err := wire.Errorf("53300", "sorry, too many clients already")
	err.Detail = fmt.Sprintf("pgherald accepts %d clients.", s.settings.Load().MaxClients)
	if len(s.clusters) > 1 {
		err.Detail = fmt.Sprintf("pgherald accepts %d clients for each cluster.", s.maxClientsOfCluster())
	}
	if s.maxClientsOfCluster() < s.settings.Load().MaxClients {
		err.Hint = "That is all that its limit on open files allows."
	}
	return err
}

// count adds one to a counter of the server's, unless it is at its limit.
func (s *Server) count(counter *int, limit int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if *counter >= limit {
		return false
	}
	*counter++
	return true
}

// forget ends a connection's place in the server's counts and tables.
func (s *Server) forget(admitted bool, processID uint32, who *identity) {
	s.mu.Lock()
	who.leaveSeat()
	s.accepted--
	if admitted {
		who.cluster.admitted--
	}
	delete(s.clients, processID)
	delete(s.tunnels, processID)
	s.mu.Unlock()
	s.descriptors.Release()
	s.connections.Done()
}

// login is a connection on its way to becoming a client.
type login struct {
	identity
	server    *Server
	settings  *Settings
	conn      net.Conn
	startup   *wire.Startup
	unsent    []byte // precedes whatever the client is told next
	admitted  bool
	processID uint32
	isWorker  bool
	adopted   bool // a client has taken over
}

// growStack gives a new goroutine the stack that a login needs while there is nothing to copy. Growing
// step by step takes a tenth of a login's time.
//
//go:noinline
func growStack(at int) byte {
	var frame [8 << 10]byte
	return frame[at]
}

func (s *Server) serve(conn net.Conn) {
	growStack(0)
	l := &login{server: s, settings: s.settings.Load(), conn: netloop.Wrap(conn)}
	l.remote, l.local, l.connected = conn.RemoteAddr(), conn.LocalAddr(), time.Now()
	ctx, cancel := context.WithTimeout(s.life, l.settings.LoginTimeout)
	defer cancel()
	reason, err := l.run(ctx)
	if l.adopted {
		return
	}
	defer s.forget(l.admitted, l.processID, &l.identity)
	if err == nil || errors.Is(err, io.EOF) {
		_ = l.conn.Close()
		return
	}
	s.disconnected(reason, err, &l.identity)
	_ = l.conn.SetDeadline(time.Now().Add(lastWords))
	_, _ = l.conn.Write(wire.AppendError(l.unsent, "FATAL", err))
	// Closing with unread input would reset the connection, and the error could be lost.
	if half, ok := conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, conn)
	}
	_ = conn.Close()
}

func (l *login) run(ctx context.Context) (reason session.Reason, err error) {
	s := l.server
	if l.settings.isBalancer(l.remote) {
		if l.conn, err = wire.ReadProxyHeader(ctx, l.conn); err != nil {
			return session.ProtocolViolation, err
		}
		l.remote = l.conn.RemoteAddr()
	}
	if l.conn, l.startup, err = wire.Negotiate(ctx, l.conn, l.settings.TLS); err != nil {
		return session.ProtocolViolation, err
	}
	if key := l.startup.CancelKey; key != nil {
		if !s.Cancel(ctx, key) && s.options.ForwardCancel != nil {
			s.options.ForwardCancel(ctx, key)
		}
		return "", nil
	}
	l.alias, l.user, l.tls = l.startup.Database, l.startup.User, tlsVersion(l.conn)
	l.cluster, l.database = s.clusterOf(l.settings, l.alias), l.settings.resolve(l.alias)
	_, l.reads = l.settings.Readers[l.alias]
	if l.settings.RequireTLS && l.tls == 0 && l.local.Network() != "unix" {
		return session.LoginFailed, wire.Errorf("28000", "pgherald requires TLS for this connection")
	}
	console := l.settings.isConsole(l.alias) && s.options.Console != nil
	if !console {
		if l.admitted = s.count(&l.cluster.admitted, s.maxClientsOfCluster()); !l.admitted {
			return tooManyClients, s.errTooManyClients()
		}
	}
	pooled := !console && !l.needsOwnBackend()
	request := auth.Request{User: l.user, Database: l.database, Alias: l.alias, Console: console, Wait: true}
	if pooled {
		request.LastWords = &l.unsent // one write, and one wake-up of the client, for all of the greeting
	}
	proof, err := l.cluster.Auth.Login(ctx, l.conn, request)
	if err == nil && !console {
		err = l.admit()
	}
	if err == nil && l.settings.LogConnections {
		s.log.Info("client connected", "database", l.alias, "user", l.user, "address", l.remote, "tls", tlsName(l.tls))
	}
	if !pooled {
		l.conn = wire.WithSmallRecords(l.conn)
	}
	switch {
	case err != nil:
	case console:
		s.options.Console(s.accepting, l.conn, cmp.Or(proof.ConsoleUser, l.user))
	case !pooled:
		return l.tunnel(ctx, proof.Secret)
	default:
		err = l.enterPool(ctx, proof)
	}
	if err == nil && !l.adopted {
		s.disconnected(session.ClientLeft, nil, &l.identity)
	}
	return session.LoginFailed, err
}

// admit applies the operator's wishes to a client that has authenticated.
func (l *login) admit() error {
	if l.server.isDisabled(l.alias) {
		refusal := wire.Errorf("55000", `database "%s" is not currently accepting connections`, l.alias)
		refusal.Detail = "It was disabled in the admin console of pgherald."
		return refusal
	}
	l.isWorker = slices.ContainsFunc(l.startup.Settings, namesWorker)
	if l.settings.ApplicationNameAddHost {
		name, host := "app", "unix" // as in PgBouncer
		if l.local.Network() != "unix" {
			host = l.remote.String()
		}
		l.startup.Settings = slices.DeleteFunc(l.startup.Settings, func(setting wire.Setting) bool {
			named := strings.EqualFold(setting.Name, "application_name")
			if named {
				name = setting.Value
			}
			return named
		})
		l.startup.Settings = append(l.startup.Settings, wire.Setting{Name: "application_name", Value: name + " - " + host})
	}
	return l.server.seat(&l.identity, l.settings.of(l.alias, l.user))
}

// namesWorker recognises a job worker's own connection. Unlike a parameter of our own, this one passes PgBouncer too.
func namesWorker(setting wire.Setting) bool {
	return strings.EqualFold(setting.Name, "application_name") && strings.HasSuffix(setting.Value, "pgherald-worker")
}

// adopt waits if the descriptor that it needs for a moment is not to be had.
func (l *login) adopt(c *client) (*netloop.Socket, error) {
	for {
		socket, err := l.server.sockets.Adopt(l.conn, (*clientEvents)(c))
		if !errors.Is(err, syscall.EMFILE) || time.Since(l.connected) > l.settings.LoginTimeout || l.server.life.Err() != nil {
			return socket, err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (l *login) becomeClient(p *rolePool) (err error) {
	s := l.server
	c := &client{identity: l.identity, server: s, pool: p, key: newKey(l.startup.Minor)}
	if c.socket, err = l.adopt(c); err != nil {
		p.Leave()
		return wire.Errorf("53000", "pgherald cannot take the connection: %v", err)
	}
	c.socket.Memory = &l.cluster.buffers
	l.adopted, c.place.Owner, c.source = true, c, p.Pool
	if l.reads {
		c.reader = &reader{}
	}
	poolSettings := l.settings.of(l.alias, l.user)
	c.keepsBackend, c.idleLimit = poolSettings.Mode == sessionMode, poolSettings.IdleInTransactionTimeout
	if l.isWorker && !c.keepsBackend && !l.reads {
		p.JoinLane(&c.place)
	}
	config := sessionclient.Config{
		Limits: sessionclient.Limits{Channels: l.settings.MaxChannels, Statements: l.settings.MaxStatements, StatementCache: l.settings.StatementCache},
		Pool:   &p.shared, User: l.user, KeepBackend: c.keepsBackend, ReadOnly: l.reads, WarnOnLoss: l.settings.WarnOnLoss, Blind: s.options.Blind,
		Catalog: p.database.catalog, Texts: &s.texts, CacheUnnamed: l.settings.CacheUnnamedStatements, LoginTrigger: p.identity.Load().LoginTrigger,
	}
	for _, setting := range l.startup.Settings {
		config.Settings = append(config.Settings, settings.Pair(setting))
	}
	c.session = session.New((*host)(c), config)
	c.session.Out.Append(l.unsent)
	s.register(&c.key, func() { s.clients[c.key.slot] = c })

	c.start(l.connected.Add(l.settings.LoginTimeout))
	c.socket.Start()
	// A shutdown that began before register has not seen this client.
	if s.life.Err() != nil {
		c.close(shutdown, errShutdown)
	} else if s.accepting.Err() != nil {
		c.drain()
	}
	return nil
}
