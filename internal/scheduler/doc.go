// Package scheduler is the job queue's clock. It ends delays and leases, fires periodic
// jobs, applies retention, and rings a queue's channel when one of these, or an
// enqueue that stayed silent, has made a job ready. The steps are SQL functions of the
// schema, each safe beside any other; this package decides when to call them.
//
// It is also the channels' sequencer: when a sender rings, or may have stayed silent, it
// delivers what pgherald.notify and pgherald.publish have staged, a batch between two steps.
//
// One session per database leads, by advisory lock. It also works the gate, which
// spares concurrent enqueuers the cluster-wide lock that NOTIFY takes at commit:
//
//	shut      it holds the gate's lock, every enqueuer rings, and it sleeps until a timer
//	open      enqueuers reported a crowd, so it let go; they are silent and it polls
//	shutting  it waits for the lock, which comes once the last silent enqueuer has
//	          ended, and then looks once more
//
// If the leader dies its locks go with it, and enqueuers ring again. What was silent at
// that moment is rung by the next leader, which starts in the state shutting.
//
// Behind a pooler a session lock would pin a backend, or be left on one. There a
// scheduler is only a stand-in: it takes no session lock, leaves the gate alone, and
// does the other steps for as long as there is no leader.
package scheduler
