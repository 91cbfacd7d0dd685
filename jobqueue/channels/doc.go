// Package channels sends messages without NOTIFY's commit lock, and lets a listener
// resume where it stopped. It needs the schema of [jobqueue.Migrate] and a scheduler,
// which `pgherald serve` and every [jobqueue.Worker] run.
//
// [Publish] adds a row in the caller's transaction. After the commit the scheduler gives
// it the channel's next position, stores it, and sends it as an ordinary notification.
// [Client.Follow] listens, and reads the stored messages only when it finds a position
// missing, or another than the scheduler has sent the notification. A message can thus be
// lost only to retention, or with the database's own past; both are errors.
package channels
