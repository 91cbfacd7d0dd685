// Package listener keeps the one LISTEN connection that all clients of a
// database share, and turns it into one ordered stream of notifications,
// replies and gaps.
//
// A call to Listen joins a queue. Whenever no round trip is under way, what is
// queued leaves as one round: a query that holds LISTEN for each channel the
// server lacks and UNLISTEN for each that nobody holds any more, or a bare Sync
// if there is neither. The reply is a barrier, and a caller never shares a round
// that had left before it called. If a round of several calls is refused, each is
// tried alone, so only the one at fault fails.
//
// Postgres 15 to 18 send the notifications of every commit that they have
// acknowledged before they answer. On any other version a marker, which the
// connection sends to itself, follows each round and ends it. On those versions
// one goes every few seconds, to find a connection that answers and hears nothing.
//
// One goroutine reads while another writes. The reader calls the Handler and the
// callers' done functions in the order of the stream. Only time spent waiting for
// the socket counts as silence.
//
// The connection opens at the first call and closes a second or two after the
// last channel was released. An empty round is sent every second, and ten seconds
// of silence end the connection. Postgres keeps nothing for a session that has
// gone, so the Handler is then told of a gap. A new connection listens on the
// channels that are still held a piece at a time, and answers calls in between;
// after the last piece the Handler is told that the gap has ended.
package listener
