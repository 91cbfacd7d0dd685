// Package wire frames the Postgres protocol and takes a client through
// start-up. It knows nothing of roles or pools.
//
// A new connection goes to [Negotiate]. Its first bytes are a TLS handshake, a
// request for encryption, a cancel request or the start-up packet. GSSAPI
// encryption is declined, and TLS is accepted if it is configured and the
// socket is not a Unix socket. Bytes that arrive together with a request for
// encryption are refused, since anyone on the path could have put them there.
// The start-up packet is parsed as Postgres 18 parses it: a minor version above
// 3.2 is negotiated down, and protocol options (_pq_.*) are reported as unknown.
//
// Negotiate takes nothing from the connection beyond that packet, so the caller
// can authenticate the client and then move the socket to an event loop. When
// it fails, the error holds a *pgconn.PgError with Postgres's SQLSTATE and
// text, unless the client has left; the caller sends it with [AppendError] and
// closes the connection.
//
// From then on a message is a type byte, a length and a body. [Header] and
// [CheckClientHeader] are enough to forward one without decoding it; [Begin],
// [End] and [Append] build one in the caller's buffer.
package wire
