// Package session is the state machine that makes a pool of backends look, to
// one client, like a Postgres session of its own. It does no I/O and starts no
// goroutine: bytes and events go in, bytes and calls to a Host come out. The
// caller serialises all calls to one Session.
//
// # Parts
//
// A session is four values, each in a package that alone writes its fields:
//
//   - client: what outlives a transaction, and what each statement and command tag means to it;
//   - txn: the transaction;
//   - input: the client's bytes;
//   - backend: what a backend keeps, and what it needs before its next client.
//
// None of them can send or wait. They are built from parts that know neither them nor each other:
//
//   - pipeline: what was sent to a backend, and which reply is owed to whom;
//   - settings: a client's settings as a value, and how a transaction changed them;
//   - prepared: a client's statements and portals, and the cache of a backend;
//   - channels: LISTEN's transaction, and the queue of notifications;
//   - pins: why a client keeps its backend;
//   - procid: the client's process id;
//   - rewrite: the few changes to a query's text, and how to hide them.
//
// State changes when Postgres's reply confirms it, or with an undo that the
// pipeline runs if the message is refused or skipped.
//
// This package has the steps. Each of its types can call only those below it:
//
//	Session             events, replies, and the phases: start, settle, leave
//	forwarder           a client's message, from its first step until it is sent or answered
//	notifier, preparer  the steps for notifications, and those for prepared statements
//	relay               bytes to either side, waiting and failing, the lease of a backend
//
// # A query
//
// A client's message waits for a backend that suits it. A guard scrubs that and gives
// it the client's settings, and the message follows in the same write, undecoded
// but for names. If the guard fails, the message is sent to another backend. The scanner
// says what it may do, and Postgres confirms it: by command tags, by a SHOW after a SET,
// and by a scan of pg_settings after an error, a rollback or a function.
//
// At a ReadyForQuery outside a transaction the session settles: it reads back
// what is still uncertain, brings its subscriptions in line, gives the backend
// back unless something pins it, sends the notifications that are due, and only
// then the ReadyForQuery. A client that changed nothing and does not listen
// settles without a message.
//
// Some SETs and resets need no backend. The pool remembers the words of each that
// Postgres has accepted, and the value that SHOW then gave. If no catalog decides
// their validity, the same words outside a transaction are answered from that.
// A client's Parse does reach Postgres, even if the backend has the statement cached,
// so that its errors and columns are those of that moment.
//
// A pipeline runs at full speed while it changes nothing. Behind a message that
// may change the session, the next waits for the reply, so that state is never
// guessed.
//
// # Steps
//
// There are no continuations. Starting, forwarding and settling are lists of
// steps. A step is done, has failed, or starts something and returns what it
// waits for. After any event the list runs again from the top.
//
// # Notifications
//
// They come from a feed, in commit order, and stay there while the client is in
// a transaction or a query. A listening client passes a barrier before its
// transaction starts and another after it ends. What precedes the first is
// delivered at once, as Postgres would have; between the two, the backend's
// process id means this client; what precedes the second precedes
// ReadyForQuery. A loss closes the client with FATAL or, if it asked for that,
// becomes a WARNING at its place in the stream.
//
// A LISTEN takes one of three ways. Outside a transaction it needs no backend, and
// subscribes the client at the next barrier. In a transaction it is forwarded, and the
// client is subscribed before the commit; the backend gets UNLISTEN * before its next
// client. For a DO block or a function, the client's channels are put on the backend
// first, and read back afterwards.
//
// # Words
//
//   - barrier: a place in the feed that every notification committed before it was asked for precedes;
//   - gap: a stretch of the feed in which notifications are missing;
//   - guard: statements ahead of a client's message, with no Sync, so that Postgres skips the message if one fails;
//   - imprint: what a backend keeps until its process ends;
//   - pin: a reason for which a client keeps its backend between transactions;
//   - read-back: a hidden query for what a transaction has left on its backend;
//   - scrub: the statements that clear what another client may have left on a backend.
package session
