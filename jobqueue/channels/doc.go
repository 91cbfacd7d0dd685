// Package channels sends messages without NOTIFY's commit lock, and lets a listener
// resume where it stopped. It needs the schema of [jobqueue.Migrate] and a scheduler,
// which `pgherald serve` and every [jobqueue.Worker] run.
//
// [Publish] adds a row in the caller's transaction. After the commit the scheduler gives
// it the channel's next position, stores it, and sends it as an ordinary notification.
// [Client.Subscribe] listens, and reads the stored messages only when it finds a
// position missing. A message can thus be lost only to retention, which is an error.
package channels
