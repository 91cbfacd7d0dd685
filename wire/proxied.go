package wire

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"

	"github.com/pires/go-proxyproto"

	"github.com/pgherald/pgherald/internal/auth/handshake"
)

const (
	proxyHeadSize   = 6   // enough to tell either version from a start-up packet
	proxyLineLimit  = 107 // of version 1
	proxyFixedBytes = 16  // of version 2, of which the last two are the size of the rest
)

// proxied is a connection that a load balancer has made for another address.
type proxied struct {
	net.Conn
	source net.Addr
}

func (p proxied) RemoteAddr() net.Addr { return p.source }
func (p proxied) NetConn() net.Conn    { return p.Conn }

// ReadProxyHeader reads the PROXY header, of version 1 or 2, with which conn must start. It returns a
// connection whose RemoteAddr is the client's, or conn itself after an error or a header that names no client.
func ReadProxyHeader(ctx context.Context, conn net.Conn) (net.Conn, error) {
	var header *proxyproto.Header
	err := handshake.Serve(ctx, conn, func() (err error) {
		header, err = readProxyHeader(conn)
		return err
	})
	if err != nil {
		return conn, err
	}
	if source, _, named := header.TCPAddrs(); named && header.Command.IsProxy() {
		return proxied{conn, source}, nil
	}
	return conn, nil
}

// readProxyHeader reads no byte beyond the header, as the library would: what follows may be TLS.
func readProxyHeader(r io.Reader) (*proxyproto.Header, error) {
	var header []byte
	more := func(size int) error {
		header = slices.Grow(header, size)[:len(header)+size]
		_, err := io.ReadFull(r, header[len(header)-size:])
		return err
	}
	err := more(proxyHeadSize)
	switch {
	case err != nil:
	case bytes.HasPrefix(header, proxyproto.SIGV1):
		for err == nil && header[len(header)-1] != '\n' && len(header) < proxyLineLimit {
			err = more(1)
		}
	case bytes.HasPrefix(proxyproto.SIGV2, header):
		err = more(proxyFixedBytes - proxyHeadSize)
		if err == nil {
			err = more(int(binary.BigEndian.Uint16(header[proxyFixedBytes-2:])))
		}
	default:
		return nil, Errorf("08P01", "a PROXY header is required from this address, which is in proxy_protocol_networks")
	}
	if err != nil {
		return nil, err
	}
	parsed, err := proxyproto.Read(bufio.NewReaderSize(bytes.NewReader(header), len(header)))
	if err != nil {
		return nil, Errorf("08P01", "invalid PROXY header: %v", err)
	}
	return parsed, nil
}
