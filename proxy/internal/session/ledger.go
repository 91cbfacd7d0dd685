package session

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// ledger is what the client has made of its session. It is told what is sent and what comes back, and can neither send nor wait.
type ledger struct {
	config    Config
	announcer interface{ Announce(Announcement) }

	tx        transaction
	backend   *Backend
	scanner   scanner
	sequences sequenceUse

	settings   settings.Client
	statements prepared.Client[sqlscan.Result]
	pins       pins.State
	channels   channels.Set
}

// end terminates a string in a message.
const end = "\x00"

type statement = prepared.Statement[sqlscan.Result]

// The transaction states of ReadyForQuery.
const (
	txIdle   = 'I'
	txFailed = 'E'
)

// transaction is what lasts from one ReadyForQuery outside a transaction block to the next that has been settled.
type transaction struct {
	status byte // of the last ReadyForQuery
	batch  batch
	// begun is set once Postgres has been sent something that the client's transaction rests on.
	begun bool
	// hadError is set if an error has come since the last ReadyForQuery.
	hadError bool
	// mixed is set once it has done more than SET and RESET, so that a setting's value may be the work of unseen code.
	mixed bool
	// unanswered is what the messages in flight may do, beyond their effects.
	unanswered unanswered
	// effects are those that no part follows.
	effects      sqlscan.Effects
	batches      int // forwarded
	retries      int
	lateBarriers int
	handover     *channels.Handover
}

// batch is how far the client's extended-protocol messages since its last Sync have come.
type batch uint8

const (
	noBatch batch = iota
	batchOpen
	batchExecuted
)

type unanswered uint8

const (
	changesStatements unanswered = 1 << iota
	endsBlock
)

// hear returns the transaction's handover, which few need.
func (tx *transaction) hear() *channels.Handover {
	if tx.handover == nil {
		tx.handover = &channels.Handover{}
	}
	return tx.handover
}

// outsideTransaction reports whether the backend, once drained, is between transactions.
func (s *ledger) outsideTransaction() bool { return s.tx.status == txIdle && !s.backend.InBatch() }

// stillFailed reports whether the transaction has failed and the open batch has run nothing that could end it.
func (s *ledger) stillFailed() bool { return s.tx.status == txFailed && s.tx.batch != batchExecuted }

// Pinned says why the session keeps its backend between transactions, if it does.
func (s *ledger) Pinned() string {
	held := s.pins.Held()
	if s.statements.HasResident() {
		held |= pins.Statement
	}
	switch {
	case s.backend == nil:
		return ""
	case s.config.KeepBackend:
		return "session mode"
	case held == 0:
		return ""
	}
	return held.String()
}

func (s *ledger) mustReadBack() bool {
	return s.settings.Changing() || s.pins.Suspicious() || s.channels.Opaque()
}

func (s *ledger) channelLimit(more int) error {
	if s.channels.Len()+more > s.config.Channels {
		return wire.Errorf("54000", "too many channels: a client may listen on %d", s.config.Channels)
	}
	return nil
}

// onLoss is the setting by which a client chooses what a loss does to it.
const onLoss = "pgherald.on_loss"

func (s *ledger) warnsOnLoss() bool {
	value := s.settings.Current().Get(onLoss)
	return strings.EqualFold(value, "warn") || s.config.WarnOnLoss && !strings.EqualFold(value, "close")
}

func checkOnLoss(set settings.Set) error {
	value := set.Shown(onLoss)
	if value == "" || strings.EqualFold(value, "warn") || strings.EqualFold(value, "close") {
		return nil
	}
	err := wire.Errorf("22023", "invalid value for parameter %q: %q", onLoss, value)
	err.Hint = "Available values: close, warn."
	return err
}

func (s *ledger) dialect() prepared.Dialect { return prepared.Dialect(s.settings.Dialect()) }

// knowsDialect is false after a statement of the open batch, which may have changed it: Postgres reports that only at the Sync.
func (s *ledger) knowsDialect() bool { return s.tx.batch != batchExecuted }

// sameInBothEncodings goes by the backend's parameters, since the client has yet to be told of a new encoding.
func (s *ledger) sameInBothEncodings(text string) bool {
	encodings := s.scanner.encodings
	encodings.Client = s.backend.parameters.Get("client_encoding")
	return encodings.Same(text)
}

func newStatement(name, text, types []byte, found *sqlscan.Result) *statement {
	return &statement{Name: string(prepared.Cut(name)), Text: string(text), Types: string(types), Found: kept(found)}
}

// residentStatement stands for a statement whose text is too long to keep, and which therefore cannot move.
func (s *ledger) residentStatement(name string) *statement {
	st := &statement{Name: name, Origin: prepared.Resident}
	s.scanner.streamed = func(found *sqlscan.Result) { st.Found = found.Clone() }
	return st
}

// lookUp returns the client's statement, as the backend will have it once the earlier batches are
// answered. One that is plain and unnamed, or unknown, is nil.
func (s *ledger) lookUp(name []byte) *statement {
	if len(name) > 0 {
		return s.statements.Get(string(prepared.Cut(name)))
	}
	st, decided := s.statements.Unnamed.OfBatch()
	if !decided {
		st, _ = s.statements.Unnamed.Accepted()
	}
	return st
}

// dropStatement records that name is gone from the client and the backend.
func (s *ledger) dropStatement(name string) (undo func()) {
	undoClient, undoBackend := s.statements.Put(name, nil), s.backend.cache.SetNamed(name, nil)
	s.tx.unanswered |= changesStatements
	return func() {
		undoClient()
		undoBackend()
	}
}

func (s *ledger) skipped(r *request) {
	if r.Note.unnamed != 0 {
		s.statements.Unnamed.Skipped(r.Note.unnamed - 1)
	}
}
