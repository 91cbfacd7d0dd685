// Package pool decides which client gets which backend, and when backends are opened and closed.
//
// A client calls [Pool.Acquire]. It gets an idle backend if there is one: its
// last, else one with the tag that it asks for, else the most recently used.
// Otherwise it joins the pool's queue, without a goroutine, and another backend
// is opened if the limits allow. A backend that is released, or has just been
// opened, goes to the first in the queue, or to a client close behind that
// prefers it. Nobody is overtaken more often than there were clients before it,
// plus one, so no wait is more than twice that of first come, first served.
//
// In a busy pool, a backend may instead wait a moment for the client that has
// released it, while that raises the throughput (see hold.go). That adds about 10 ms to a wait at most.
//
// A client that accepts none of the idle backends gets a new one, in place of the longest idle if the pool is full.
//
// Pools share limits: those of a database, those of a role, and the budget of
// the process. A pool that is held up by one has the longest idle backend under
// that limit closed. If none is idle for long enough, a larger pool gives up a busy
// one, so that pools take turns. When Postgres refuses a connection for lack
// of slots, what is open at that moment acts as such a limit until the next [Set.Tend].
//
// A job worker that would have to wait uses the pool's lane instead: two more backends, under the same limits.
//
// While Postgres is away, clients wait and the pool keeps trying. When it refuses
// the pool's password, they share the backends that exist, which no longer age.
// So that there is one, a pool with clients and a password keeps at least one open.
//
// One lock guards all pools of a [Set], and nothing blocks under it. A call that
// may end another client's wait takes a [Grants], which the caller delivers once
// it holds no lock of its own.
package pool
