package wire

// Signal is what one client asks to be done to another, which it names by process id.
// The values pass between hubs and gateways, and must not change.
type Signal uint8

const (
	// SignalNone only looks the client up.
	SignalNone Signal = iota
	// SignalCancel is pg_cancel_backend.
	SignalCancel
	// SignalTerminate is pg_terminate_backend.
	SignalTerminate
)
