package wire

import (
	"crypto/tls"
	"net"
	"slices"
)

// MaxRecord is the most that Postgres puts into one TLS record. Some versions of libpq rely
// on that: they leave the rest of a longer one in OpenSSL's buffer, and wait for the socket.
const MaxRecord = 8 << 10

type smallRecords struct{ *tls.Conn }

// WithSmallRecords returns a connection that writes no TLS record over MaxRecord.
func WithSmallRecords(conn net.Conn) net.Conn {
	if secured, isTLS := conn.(*tls.Conn); isTLS {
		return smallRecords{secured}
	}
	return conn
}

func (c smallRecords) Write(data []byte) (written int, err error) {
	for record := range slices.Chunk(data, MaxRecord) {
		n, err := c.Conn.Write(record)
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}
