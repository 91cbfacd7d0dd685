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
// write, so the busier the channel, the cheaper each delivery. Channels take
// turns of equal work, so a quiet one does not wait for the sweep of a flooded one.
//
// The source is always read, so that no barrier and no quiet channel waits for a
// slow subscriber. When the logs together pass their bound, the subscribers that
// are furthest behind have their queues emptied, and a Loss takes their place.
// So does one that is past its own bound, is stalled, and has read nothing for a
// second. Queues are measured each time the stream has carried a 64th of a bound.
//
// When the source is lost, each subscriber finds a Loss behind what was already
// queued, and another where the stream is whole again: only from there on can a
// client catch up without missing more.
//
// A gRPC call of Subscribe and a browser's stream are subscribers too. Each has a
// follower, which converts to UTF-8 and, through internal/published, makes up from
// history for whatever a channel of published messages has lost.
package fanout
