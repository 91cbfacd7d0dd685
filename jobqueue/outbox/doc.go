// Package outbox carries rows that an application inserts into a table onward,
// as jobs or as NATS JetStream messages.
//
// A row's way begins when its transaction commits. In WAL mode Postgres decodes
// the insert and streams it in commit order. In poll mode a trigger has copied it
// into pgherald._relay_pending in the application's own transaction, so a row that
// commits late is simply found late: there is no cursor for it to fall behind.
// A backfill copies into the same table, in either mode, which lets it outlive
// the snapshot it was read from.
//
// Rows gather into a batch while the previous batch is being written, so an idle
// relay sends a row at once and a busy one sends thousands together. For NATS the
// batch is published first, with one message in flight per aggregate. Then one
// transaction inserts the jobs, sets aside the rows that could not be mapped and
// moves the checkpoint, by compare-and-swap. A crash before that commit repeats
// the batch, which makes jobs exactly once and messages at least once.
//
// Of any number of processes, the holder of an advisory lock leads. Every failure
// but one ends in waiting and starting again from the checkpoint. The exception is
// [ErrGap]: rows may have passed unseen, and carrying on would hide that.
package outbox
