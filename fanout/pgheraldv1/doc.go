// Package pgheraldv1 is the gRPC interface of a hub, generated from fanout/proto.
// Services use [NotificationsClient]; [HubClient] is for gateways.
// After changing the definitions, run go generate ./fanout/pgheraldv1.
package pgheraldv1

// The generators have a module file of their own, because buf asks for a newer
// protobuf than the product is built with.
//go:generate go -C ../proto tool -modfile=tools.mod buf lint
//go:generate go -C ../proto tool -modfile=tools.mod buf generate
