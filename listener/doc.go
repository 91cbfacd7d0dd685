// Package listener keeps the one LISTEN connection that all clients of a
// database share, and turns it into one ordered stream of notifications,
// replies and gaps.
//
// A call to Listen joins a queue. Whenever no round trip is under way, all that
// is queued leaves as one round: a query that holds LISTEN for each channel the
// server lacks and UNLISTEN for each that nobody holds any more, or a bare Sync
// if there is neither. Postgres sends the notifications of every commit that it
// has acknowledged before it answers, so the reply is a barrier, and a caller
// never shares a round that had left before it called. If a round of several
// calls is refused, each is tried alone, so only the one at fault fails.
//
// One goroutine reads while another writes. The reader calls the Handler and the
// callers' done functions in the order of the stream. While the Handler blocks,
// nothing is read and Postgres's own queue takes the burst; only time spent
// waiting for the socket counts as silence.
//
// The connection opens at the first call and closes a second or two after the
// last channel was released. An empty round is sent every second, and ten seconds
// of silence end the connection. Postgres keeps nothing for a session that has
// gone, so the Handler is then told of a gap, and once more when a new connection
// listens on every channel that is still held.
package listener
