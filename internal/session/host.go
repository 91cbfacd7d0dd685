package session

// Host carries out a session's actions. No method blocks, and none calls back into the session.
type Host interface {
	// Acquire returns a backend, or nil; then Attach or AcquireFailed follows.
	Acquire() *Backend
	// StopWaiting withdraws an Acquire that returned nil. It is false if that is too late.
	StopWaiting() bool
	// Exhausted reports whether an Acquire would have to wait for another client.
	Exhausted() bool
	// Contended reports whether the pool wants its backends back.
	Contended() bool
	// Release gives up the session's backend.
	Release(Fate)
	// Subscribe returns an empty feed.
	Subscribe() Feed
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
	// FunctionsChanged follows a transaction that defined functions.
	FunctionsChanged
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
)

// Feed is a client's queue of notifications, which are in the server's encoding.
type Feed interface {
	// Listen adds channels, if any, and is a barrier. Session.FeedPassed follows, at its place in the stream.
	Listen(channels []string)
	// Unlisten also drops what is queued for the channels.
	Unlisten(channels []string)
	// SetOwn replaces the sender backend by client in notifications that are queued from now on.
	SetOwn(backend, client uint32)
	// Read appends whole messages, up to limit bytes but at least one, and stops at a loss.
	Read(dst []byte, limit int) (out []byte, loss error)
	// Loss returns a loss that Read has yet to reach.
	Loss() error
	// Lag returns the number of bytes queued.
	Lag() int
	// SetStall says why the queue is not being read.
	SetStall(Stall)
	Close()
}

// Stall is why a client is not being sent its notifications.
type Stall uint8

// The stalls.
const (
	Flowing Stall = iota
	SocketFull
	Busy
)

// Limits bound one session.
type Limits struct {
	Channels       int
	Statements     int
	StatementCache int // of each backend
}

// Config describes a client that has been authenticated.
type Config struct {
	Limits
	Pool *Shared
	User string
	// Settings are those of the start-up packet, in order.
	Settings []Pair
	// KeepBackend selects session pooling.
	KeepBackend bool
	// WarnOnLoss applies unless the client sets pgherald.on_loss.
	WarnOnLoss bool
}
