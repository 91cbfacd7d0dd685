package session

import (
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/wire"
)

// Host carries out a session's actions. No method blocks, and none calls back into the session.
type Host interface {
	// Acquire returns a backend, or nil; then Attach or AcquireFailed follows.
	Acquire(Want) *Backend
	// AwaitReplay reports whether the standby of the session's backend has all that a new transaction is owed. If not, Replayed follows.
	AwaitReplay() bool
	// StopWaiting withdraws an Acquire that returned nil, or an AwaitReplay. It is false if that is too late.
	StopWaiting() bool
	// Exhausted reports whether an Acquire would have to wait for another client.
	Exhausted() bool
	// Contended reports whether the pool wants its backends back.
	Contended() bool
	// MemoryIsScarce reports whether the clients of its cluster hold more bytes than they may.
	MemoryIsScarce() bool
	// MayKeepStatement reports whether there is room for the text of a long unnamed statement.
	MayKeepStatement() bool
	// Release gives up the session's backend.
	Release(Fate)
	// Subscribe returns an empty feed, each of whose barriers ends in FeedPassed.
	Subscribe() channels.Feed
	// AwaitCatalog has CatalogRead follow, once the catalog is up to date or that has taken too long.
	AwaitCatalog()
	// AwaitTypes is AwaitCatalog for the types that functions declare.
	AwaitTypes()
	// Signal has Signalled follow, once the client with that process id has been signalled or cannot be found.
	Signal(processID uint32, signal wire.Signal)
	// WakeAfter has Wake follow after a while, in place of any that is still to come.
	WakeAfter(time.Duration)
	// Flush writes Session.Out and reports whether the client has taken all of it.
	Flush() bool
	// Welcome returns the client's BackendKeyData.
	Welcome() (processID uint32, secret []byte)
	// Announce tells of a statement that concerns more than this session.
	Announce(Announcement)
	// Disconnect closes the client, once Session.Out is written. The error is nil if it left by itself.
	Disconnect(Reason, error)
	// Finished follows Disconnect, once the session has no backend and waits for none.
	Finished()
}

// Want says which backend a session needs.
type Want struct {
	// Fresh demands one that is opened for this client.
	Fresh bool
	// Client demands one that suits it, and prefers its last or else one with its settings. It does not change during the wait.
	Client *backend.Client
}

// Fate is what becomes of a released backend.
type Fate uint8

const (
	// Reuse returns it to the pool.
	Reuse Fate = iota
	// Discard closes it.
	Discard
	// Abort cancels its query and closes it.
	Abort
)

// Announcement is an event for Host.Announce.
type Announcement uint8

const (
	// DatabaseWanted precedes a statement that idle backends of some database would make fail.
	DatabaseWanted Announcement = iota
	// HiddenListen reports that a backend listens although no statement was seen to ask for it.
	HiddenListen
)

// Reason says why a client was disconnected, in the log and the metrics.
type Reason string

// The reasons that a session itself finds.
const (
	ClientLeft        Reason = "client_left"
	LoginFailed       Reason = "login_failed"
	ProtocolViolation Reason = "protocol_violation"
	BackendLost       Reason = "backend_lost"
	StateLost         Reason = "session_state_lost"
	NotificationsLost Reason = "notifications_lost"
	Killed            Reason = "killed"
)
