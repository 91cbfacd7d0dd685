// Package channels sends messages without NOTIFY's commit lock, and lets a listener
// resume where it stopped. It needs the schema of [jobqueue.Migrate] and a scheduler,
// which `pgherald serve` and every [jobqueue.Worker] run.
//
// [Publish] adds a row in the caller's transaction. After the commit the scheduler gives
// it the channel's next position, stores it, and sends it as an ordinary notification.
// [Client.Follow] listens, and reads the stored messages only when it finds a position
// missing, or another than the scheduler has sent the notification. A message can thus be
// lost only to retention, or with the database's own past; both are errors.
//
// So a subscriber that keeps up runs no query, except for a payload over 7,999 bytes, on a
// channel where pgherald.notify has ever sent what looks like a published message (and then
// perhaps for a new channel's first message), and while all schedulers connect through the
// proxy or are of an older release. A hub also reads text beyond ASCII from history, in a
// database that is not UTF8.
package channels
