// Package jobqueue is a job queue in Postgres whose jobs run in order per key, and whose
// idle workers are woken by NOTIFY. It wraps the SQL functions of the schema pgherald,
// which [Migrate] installs, and works straight on Postgres or through the proxy.
//
// [Enqueue] inserts a job in the caller's transaction, so the job exists exactly if that
// commits. The commit rings the queue's channel. A [Worker] with a free slot then claims
// the job, unless an earlier job of its key is unfinished, it waits for others
// ([Spec.After]) or the queue is at its [Limits], and holds a lease on it, which
// it extends while the handler runs. What the handler returns is stored with the
// worker's next claim: nil completes the job, and an error schedules a retry, which keeps
// the job's place in its key. A job that has used up its attempts is kept as failed, and
// its key moves on.
//
// If the worker dies, the lease runs out and another attempt starts, so a job runs at
// least once. A handler that completes the job in its own transaction ([HandleTx],
// [Job.Complete]) has its database effects exactly once: after a takeover the stale
// attempt's completion fails, and its effects roll back with it.
//
// A long handler saves its progress with [Job.Step], which a retry skips, and gives up its
// worker while it waits, with [Job.Sleep] and [Job.AwaitSignal]. Jobs of different
// tenants ([Spec.Tenant]) take turns, each within the limits of [LimitTenants].
package jobqueue
