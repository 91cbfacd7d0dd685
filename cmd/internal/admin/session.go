package admin

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/wire"
)

const (
	maxMessageBytes = 64 << 10
	maxPrepared     = 100 // statements, and portals
	flushBytes      = 32 << 10
)

// session speaks the protocol with one administrator.
type session struct {
	console *Console
	conn    net.Conn
	user    string
	key     string // the process id and secret of its BackendKeyData

	out         []byte
	broken      error // the first failure to write
	transaction byte  // for ReadyForQuery: drivers that open transactions check it
	skipping    bool  // from an error in the extended protocol until Sync
	statements  map[string]statement
	portals     map[string]*portal
}

// portal is a statement on its way to the client.
type portal struct {
	statement
	formats []int16
	ran     bool
	rows    [][]any // not yet sent
}

func (s *session) serve(ctx context.Context) error {
	s.transaction, s.statements, s.portals = 'I', map[string]statement{}, map[string]*portal{}
	reader := pgproto3.NewBackend(s.conn, io.Discard)
	reader.SetMaxBodyLen(maxMessageBytes)
	s.ready()
	for s.broken == nil {
		message, err := receive(reader)
		if _, leaving := message.(*pgproto3.Terminate); leaving {
			return nil
		}
		if err == nil {
			err = s.handle(ctx, message)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func receive(reader *pgproto3.Backend) (pgproto3.FrontendMessage, error) {
	message, err := reader.Receive()
	if _, network := errors.AsType[net.Error](err); err != nil && !network && !errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, wire.Errorf("08P01", "invalid message: %v", err)
	}
	return message, err
}

// handle returns only the errors that end the session.
func (s *session) handle(ctx context.Context, message pgproto3.FrontendMessage) error {
	if _, isSync := message.(*pgproto3.Sync); s.skipping && !isSync {
		return nil
	}
	var err error
	switch message := message.(type) {
	case *pgproto3.Query:
		if err := s.query(ctx, message.String); err != nil {
			s.out = wire.AppendError(s.out, "ERROR", err)
		}
		s.ready()
	case *pgproto3.Sync:
		s.ready()
	case *pgproto3.Flush:
		s.flush()
	case *pgproto3.Parse:
		err = s.parse(message)
	case *pgproto3.Bind:
		err = s.bind(message)
	case *pgproto3.Describe:
		err = s.describe(message)
	case *pgproto3.Execute:
		var p *portal
		if p, err = s.portal(message.Portal); err == nil {
			err = s.execute(ctx, p, int(message.MaxRows))
		}
	case *pgproto3.Close:
		if message.ObjectType == 'S' {
			delete(s.statements, message.Name)
		} else {
			delete(s.portals, message.Name)
		}
		s.send(&pgproto3.CloseComplete{})
	default:
		return wire.Errorf("08P01", "the admin console takes only queries")
	}
	if err != nil {
		s.out, s.skipping = wire.AppendError(s.out, "ERROR", err), true
		s.flush()
	}
	return nil
}

// query runs nothing unless it understands every statement.
func (s *session) query(ctx context.Context, text string) error {
	statements, err := s.console.parse(text)
	if err != nil {
		return err
	}
	for _, statement := range statements {
		p := &portal{statement: statement}
		if statement.columns != nil {
			s.describeRows(p)
		}
		if err := s.execute(ctx, p, 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) parse(message *pgproto3.Parse) error {
	statements, err := s.console.parse(message.Query)
	_, exists := s.statements[message.Name]
	switch {
	case err != nil:
		return err
	case len(statements) > 1:
		return wire.Errorf("42601", "cannot insert multiple commands into a prepared statement")
	case exists && message.Name != "":
		return wire.Errorf("42P05", "prepared statement %q already exists", message.Name)
	case !exists && len(s.statements) >= maxPrepared:
		return wire.Errorf("54000", "the admin console keeps at most %d prepared statements", maxPrepared)
	}
	s.statements[message.Name] = statements[0]
	s.send(&pgproto3.ParseComplete{})
	return nil
}

func (s *session) bind(message *pgproto3.Bind) error {
	statement, err := s.statement(message.PreparedStatement)
	formats := message.ResultFormatCodes
	switch {
	case err != nil:
		return err
	case len(message.Parameters) > 0:
		return wire.Errorf("08P01", "the admin console's commands take no parameters")
	case len(formats) > 1 && len(formats) != len(statement.columns):
		return wire.Errorf("08P01", "bind message has %d result formats but query has %d columns", len(formats), len(statement.columns))
	case len(s.portals) >= maxPrepared:
		return wire.Errorf("54000", "the admin console keeps at most %d portals", maxPrepared)
	}
	s.portals[message.DestinationPortal] = &portal{statement: statement, formats: slices.Clone(formats)}
	s.send(&pgproto3.BindComplete{})
	return nil
}

func (s *session) describe(message *pgproto3.Describe) (err error) {
	p := &portal{}
	if message.ObjectType != 'S' {
		p, err = s.portal(message.Name)
	} else if p.statement, err = s.statement(message.Name); err == nil {
		s.send(&pgproto3.ParameterDescription{})
	}
	if err == nil {
		s.describeRows(p)
	}
	return err
}

func (s *session) describeRows(p *portal) {
	if p.columns == nil {
		s.send(&pgproto3.NoData{})
		return
	}
	var description pgproto3.RowDescription
	for i, column := range p.columns {
		description.Fields = append(description.Fields, column.describe(p.format(i)))
	}
	s.send(&description)
}

// execute sends at most limit rows; 0 is all.
func (s *session) execute(ctx context.Context, p *portal, limit int) (err error) {
	if p.run == nil {
		s.send(&pgproto3.EmptyQueryResponse{})
		return nil
	}
	if !p.ran {
		p.ran = true
		if p.rows, err = s.console.run(ctx, s, p.statement); err != nil {
			return err
		}
	}
	for sent := 0; len(p.rows) > 0; sent++ {
		if sent == limit && limit > 0 {
			s.send(&pgproto3.PortalSuspended{})
			return nil
		}
		var row pgproto3.DataRow
		for i, value := range p.rows[0] {
			row.Values = append(row.Values, encode(value, p.format(i)))
		}
		s.send(&row)
		p.rows = p.rows[1:]
	}
	s.send(&pgproto3.CommandComplete{CommandTag: []byte(p.tag)})
	return nil
}

func (p *portal) format(column int) int16 {
	if len(p.formats) == 0 {
		return pgproto3.TextFormat
	}
	return p.formats[min(column, len(p.formats)-1)]
}

func (s *session) statement(name string) (statement, error) {
	if found, exists := s.statements[name]; exists {
		return found, nil
	}
	return statement{}, wire.Errorf("26000", "prepared statement %q does not exist", name)
}

func (s *session) portal(name string) (*portal, error) {
	if found, exists := s.portals[name]; exists {
		return found, nil
	}
	return nil, wire.Errorf("34000", "portal %q does not exist", name)
}

func (s *session) ready() {
	s.skipping = false
	if s.transaction == 'I' {
		clear(s.portals)
	}
	s.send(&pgproto3.ReadyForQuery{TxStatus: s.transaction})
	s.flush()
}

func (s *session) send(message pgproto3.BackendMessage) {
	if s.broken == nil {
		s.out, s.broken = message.Encode(s.out)
	}
	if len(s.out) >= flushBytes {
		s.flush()
	}
}

func (s *session) flush() {
	if s.broken == nil && len(s.out) > 0 {
		_, s.broken = s.conn.Write(s.out)
	}
	s.out = s.out[:0]
}
