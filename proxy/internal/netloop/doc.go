// Package netloop turns connections into sockets that never block: bytes that
// arrive are handed to a callback, and bytes that the kernel refuses wait in a
// backlog.
//
// On Linux a few event loops watch all sockets through epoll, so a relayed
// message costs one read and one write, and an idle connection has neither a
// goroutine nor a buffer. Elsewhere each socket has a goroutine that waits in
// the Go runtime's poller. Only the waiting differs; everything else, TLS
// included, is the same code.
//
// The backlog has no bound of its own. Its owner bounds it by pausing whatever
// feeds it.
package netloop
