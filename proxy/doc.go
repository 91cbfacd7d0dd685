// Package proxy accepts Postgres clients and serves them from pools of backends.
// A program that embeds it calls [Open], and then [Server.Run].
//
// A connection starts on a goroutine of its own, for TLS and authentication.
// Then it moves to an event loop and the goroutine ends. From there on a client
// is a session (see proxy/internal/session, which holds all of the protocol logic)
// behind a lock. Whatever concerns it, be it bytes from either socket, a free
// backend, a barrier or a notification, takes that lock, tells the session,
// and writes what the session has produced, without blocking.
//
// When a socket refuses bytes, reading from the other one pauses, so a value of
// any size passes through bounded buffers. A client without a backend waits in
// its pool's queue (see proxy/internal/pool) until a timeout.
//
// Locks are taken in this order: Server or client, database, pool. No goroutine holds
// the locks of two clients: a backend goes to the next client only once the
// previous one is unlocked.
package proxy
