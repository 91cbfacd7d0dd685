// Package published turns the notifications of pgherald.publish, which may have gaps, may lack
// their payloads and may be forged, into each message once and in order. It serves the many
// subscribers of one process: gRPC calls and browsers' streams.
//
// A [Feed] is one subscriber's place in some channels. A notification is "POSITION PAYLOAD" or
// "POSITION". If the sequencer sent it, it is the next of its channel and it has its payload, it is
// passed on, and Postgres is asked nothing. Any other that is ahead makes the Feed read history.
// Only the loss of the latest notifications cannot be seen by arithmetic: whoever has listened
// anew, or knows of a loss, calls [Feed.Check]. The schema's cursors.sql explains epochs.
//
// A [History] answers all feeds of a database on one connection. What they ask while a query is
// under way leaves as the next, in which equal questions count once. The answers are pages of about
// 64 KiB, which feeds borrow; equal pages are shared. When the pages together pass their bound, no
// more are read until some come back, and those that have been out for a second are recalled.
// Their feeds read them again later, so a slow subscriber costs queries and not memory.
package published
