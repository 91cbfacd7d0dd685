package fanout

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// clusterNameHeader names the cluster that a gateway's call is for, unless that is the default one.
// A stream's response repeats it, which a hub that knows nothing of clusters does not.
const clusterNameHeader = "pgherald-cluster-name"

// HubCluster is a further Postgres that a hub serves. Its fields are like those of HubOptions.
type HubCluster struct {
	Router  *Router
	Signal  SignalFunc
	Cluster Cluster
}

// hubCluster has its own exchange, since the right to signal a client is judged by the name of its role.
type hubCluster struct {
	HubCluster
	name    string // empty for the default cluster
	cancels cancelExchange
}

func (h *Hub) addCluster(name string, parts HubCluster) {
	h.clusters[name] = &hubCluster{HubCluster: parts, name: name, cancels: cancelExchange{watchers: map[*watcher]struct{}{}}}
}

// clusterOf finds the cluster that a call is for.
func (h *Hub) clusterOf(ctx context.Context) (*hubCluster, error) {
	name := headerOf(ctx, clusterNameHeader)
	if c := h.clusters[name]; c != nil {
		return c, nil
	}
	return nil, status.Errorf(codes.NotFound, "the hub has no cluster %.80q", name)
}

// tellCluster sets a stream's headers.
func (h *Hub) tellCluster(stream grpc.ServerStream) error {
	c, err := h.clusterOf(stream.Context())
	if err != nil {
		return err
	}
	if c.name != "" {
		if err := stream.SetHeader(metadata.Pairs(clusterNameHeader, c.name)); err != nil {
			return err
		}
	}
	return c.Cluster.tell(stream)
}

// checkCluster refuses a hub that would serve another cluster, on a stream that has had its first response.
func (u *Uplink) checkCluster(ctx context.Context, stream grpc.ClientStream) error {
	header, _ := stream.Header() // an error has come with that response
	if name := u.options.ClusterName; name != "" && len(header.Get(clusterNameHeader)) == 0 {
		return status.Errorf(codes.Aborted, "the hub is too old to serve the cluster %q", name)
	}
	return u.options.Cluster.compare(ctx, stream)
}

func headerOf(ctx context.Context, name string) string {
	if values := metadata.ValueFromIncomingContext(ctx, name); len(values) > 0 {
		return values[0]
	}
	return ""
}
