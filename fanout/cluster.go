package fanout

import (
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const (
	// clusterHeader asks, in a request, for the hub's cluster, which the response then has under the same name.
	clusterHeader = "pgherald-cluster"
	// clusterTimeout, once for each side, is well within hubSilence.
	clusterTimeout = 1500 * time.Millisecond
)

// Cluster identifies the Postgres that a process uses: its system identifier and, for a primary,
// a space and the time at which it started. A copy of a cluster has the same identifier.
type Cluster func(ctx context.Context) (string, error)

// identify returns nothing if the cluster cannot be told, which is no reason to refuse service.
func (c Cluster) identify(ctx context.Context) string {
	if c == nil {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, clusterTimeout)
	defer cancel()
	identity, _ := c(ctx)
	return identity
}

// tell answers a stream that has asked.
func (c Cluster) tell(stream grpc.ServerStream) error {
	if len(metadata.ValueFromIncomingContext(stream.Context(), clusterHeader)) == 0 {
		return nil
	}
	return stream.SetHeader(metadata.Pairs(clusterHeader, c.identify(stream.Context())))
}

func (c Cluster) ask(ctx context.Context) context.Context {
	if c == nil {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, clusterHeader, "?")
}

// otherCluster is why a hub is refused whose notifications are not those of the gateway's Postgres.
type otherCluster struct{ own, hubs string }

func (e otherCluster) Error() string {
	return fmt.Sprintf("the hub listens on another Postgres cluster (%s) than this gateway's upstream (%s)", e.hubs, e.own)
}

// compare checks the answer on a stream that has had its first response.
func (c Cluster) compare(ctx context.Context, stream grpc.ClientStream) error {
	header, _ := stream.Header() // an error has come with that response
	told := header.Get(clusterHeader)
	if len(told) == 0 || told[0] == "" {
		return nil
	}
	own := c.identify(ctx)
	system, started, isPrimary := strings.Cut(own, " ")
	hubSystem, hubStarted, hubIsPrimary := strings.Cut(told[0], " ")
	if own != "" && (system != hubSystem || isPrimary && hubIsPrimary && started != hubStarted) {
		return otherCluster{own, told[0]}
	}
	return nil
}
