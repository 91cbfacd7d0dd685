// Package session is the state machine that makes a pool of backends look, to
// one client, like a Postgres session of its own. It does no I/O and starts no
// goroutine: bytes and events go in, bytes and calls to a Host come out. The
// caller serialises all calls to one Session.
//
// # A query
//
// A client's message waits until the session has a backend whose settings are
// the client's. It is then forwarded, undecoded but for names, and the reply
// that it is owed joins the backend's queue of expectations. Replies are
// matched against that queue, which is how the proxy's own messages stay hidden
// and how an error takes back what the skipped messages would have done.
//
// At a ReadyForQuery outside a transaction the session settles: it asks the
// backend about whatever the scanner saw that might have changed (settings,
// temporary tables, locks), brings its subscriptions in line, gives the backend
// back unless something pins it, sends the notifications that are due, and only
// then the ReadyForQuery. A client that changed nothing and does not listen
// settles without a message.
//
// A pipeline runs at full speed while it changes nothing. Behind a message that
// may change the session, the next waits for the reply, so that state is never
// guessed.
//
// # Waiting
//
// There are no continuations. Forwarding and settling are lists of steps, each
// of which either finds its condition met or starts something and returns
// false. After any event the list runs again from the top.
//
// # Notifications
//
// They come from a Feed, in commit order, and stay there while the client is in
// a transaction or a query. A listening client passes a barrier before its
// transaction starts and another after it ends. What precedes the first is
// delivered at once, as Postgres would have; between the two, the backend's
// process id means this client; what precedes the second precedes
// ReadyForQuery. A loss closes the client with FATAL or, if it asked for that,
// becomes a WARNING at its place in the stream.
package session
