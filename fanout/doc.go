// Package fanout routes notifications from one source per database to any number
// of subscribers, each in commit order and never with an untold loss.
//
// A notification arrives from the listener as the bytes that a client is sent.
// It is copied once, to the end of its channel's log. A subscriber's queue is a
// cursor in the log of each of its channels, so falling behind costs no memory of
// its own, and an entry goes when the last cursor has passed it. The source
// visits only the subscribers that had caught up, and hands them to a few
// sweepers. A sweeper calls each one's wake function, which calls Read and writes
// to a socket without blocking. Whatever arrives during a sweep joins the next
// write, so the busier the channel, the cheaper each delivery.
//
// When subscribers fall behind, the Router asks why. If the consumers are short
// of time, or if the clients that lag are together reading fast, it stops reading
// the source, and Postgres's queue takes the burst. A client that is in a
// transaction is never waited for, and one that has stopped or trickles for about
// a second at most. Its queue grows to its bound, is emptied, and a Loss takes
// its place. Queues are measured each time the stream has carried a 64th of the
// bound, and may pass it by that much.
//
// When the source is lost, each subscriber finds a Loss behind what was already
// queued, and another where the stream is whole again: only from there on can a
// client catch up without missing more.
package fanout
