// Package workers has no Go API. Its folders node and python hold the workers for those
// languages, and its tests put them and the Go worker through one set of scenarios.
package workers
