package wire

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/pgherald/pgherald/internal/auth/handshake"
)

// What stands in place of a protocol version in a packet that is no start-up packet.
const (
	cancelRequestCode = 1234<<16 | 5678
	sslRequestCode    = 1234<<16 | 5679
	gssRequestCode    = 1234<<16 | 5680
)

const (
	maxStartupBody     = 10000 // as in Postgres
	requestSize        = 8     // of SSLRequest and GSSENCRequest, and the least of any packet
	pipelinedLimit     = 8192  // how much of what trails such a request is discarded
	tlsHandshakeRecord = 0x16
	terminateHead      = "X\x00\x00\x00"
)

// Negotiate answers SSLRequest, GSSENCRequest and direct TLS, reads the
// start-up packet and sends NegotiateProtocolVersion when due. A nil config
// declines TLS. A client that leaves without a word, or with Terminate, gives io.EOF.
//
// It returns the connection to go on with, or to send the error on: conn
// itself, or a *tls.Conn from which NetConn methods lead to conn.
func Negotiate(ctx context.Context, conn net.Conn, config *tls.Config) (net.Conn, *Startup, error) {
	n := negotiation{conn: conn, config: config}
	if _, unix := conn.LocalAddr().(*net.UnixAddr); unix {
		n.config = nil
	}
	var startup *Startup
	err := handshake.Serve(ctx, conn, func() (err error) {
		startup, err = n.run()
		return err
	})
	if err != nil {
		return n.conn, nil, err
	}
	return n.conn, startup, nil
}

type negotiation struct {
	conn   net.Conn
	config *tls.Config // nil if TLS is not, or no longer, on offer
	// Each request may be made once; a second one is read as a protocol version.
	sslAnswered, gssAnswered bool
}

func (n *negotiation) run() (*Startup, error) {
	for first := true; ; first = false {
		head := make([]byte, 4)
		if _, err := io.ReadFull(n.conn, head); err != nil {
			return nil, incomplete(err)
		}
		if first && head[0] == tlsHandshakeRecord {
			if err := n.acceptDirectTLS(head); err != nil {
				return nil, err
			}
			continue
		}
		if string(head) == terminateHead {
			// node-postgres sends it on end() right after connect(), and crashes on a reply or a reset.
			_, _ = n.conn.Read(make([]byte, pipelinedLimit))
			return nil, io.EOF
		}
		packet, pipelined, err := n.readPacket(int(int32(binary.BigEndian.Uint32(head))))
		if err != nil {
			return nil, err
		}
		switch code := binary.BigEndian.Uint32(packet); {
		case code == sslRequestCode && !n.sslAnswered:
			err = n.answerSSL(pipelined)
		case code == gssRequestCode && !n.gssAnswered:
			err = n.answerGSS(pipelined)
		case code == cancelRequestCode:
			return parseCancel(packet[4:])
		default:
			return n.start(code, packet[4:])
		}
		if err != nil {
			return nil, err
		}
	}
}

// readPacket reads what follows a length word. A client must wait for the
// answer to a packet of the least size, so only there is it safe to look for more.
func (n *negotiation) readPacket(size int) (packet []byte, pipelined bool, err error) {
	if size < requestSize || size-4 > maxStartupBody {
		refusal := Errorf("08P01", "invalid length of startup packet")
		refusal.Detail = fmt.Sprintf("The length is %d, and must be between %d and %d.", size, requestSize, maxStartupBody+4)
		return nil, false, refusal
	}
	body := size - 4
	room := body
	if size == requestSize {
		room += pipelinedLimit
	}
	packet = make([]byte, room)
	got, err := io.ReadAtLeast(n.conn, packet, body)
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return packet[:body], got > body, incomplete(err)
}

func incomplete(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return Errorf("08P01", "incomplete startup packet")
	}
	return err
}

func (n *negotiation) answerSSL(pipelined bool) error {
	n.sslAnswered = true
	answer := []byte{'N'}
	if n.config != nil {
		answer[0] = 'S'
	}
	if _, err := n.conn.Write(answer); err != nil {
		return err
	}
	if n.config != nil {
		n.gssAnswered = true
		if _, err := n.startTLS(nil); err != nil {
			return err
		}
	}
	return refuseIf(pipelined, "SSL")
}

func (n *negotiation) answerGSS(pipelined bool) error {
	n.gssAnswered = true
	if _, err := n.conn.Write([]byte{'N'}); err != nil {
		return err
	}
	return refuseIf(pipelined, "GSSAPI encryption")
}

func refuseIf(pipelined bool, request string) error {
	if !pipelined {
		return nil
	}
	refusal := Errorf("08P01", "received unencrypted data after %s request", request)
	refusal.Detail = "This could be either a client-software bug or evidence of an attempted man-in-the-middle attack."
	return refusal
}

func (n *negotiation) acceptDirectTLS(head []byte) error {
	if n.config == nil {
		return Errorf("08P01", "received direct SSL connection request, but SSL is not offered on this socket")
	}
	conn, err := n.startTLS(head)
	if err != nil {
		return err
	}
	// Without ALPN the client may be a browser that was tricked into coming here.
	if conn.ConnectionState().NegotiatedProtocol != alpnProtocol {
		return Errorf("08P01", "received direct SSL connection request without ALPN protocol negotiation extension")
	}
	return nil
}

func (n *negotiation) startTLS(unread []byte) (*tls.Conn, error) {
	conn := newTLSServer(n.conn, unread, n.config)
	n.conn, n.config = conn, nil
	if err := conn.Handshake(); err != nil {
		return nil, fmt.Errorf("could not accept SSL connection: %w", err)
	}
	return conn, nil
}

func (n *negotiation) start(version uint32, body []byte) (*Startup, error) {
	major, minor := version>>16, version&0xffff
	if major != 3 {
		refusal := Errorf("0A000", "unsupported frontend protocol %d.%d: server supports 3.0 to 3.%d", major, minor, latestMinor)
		if major == 1 || major == 2 {
			// Such a client reads only the old form of an error; closing keeps the caller from adding the new one.
			_, _ = fmt.Fprintf(n.conn, "EFATAL:  %s\n\x00", refusal.Message)
			_ = n.conn.Close()
		}
		return nil, refusal
	}
	packet, err := parseParameters(body)
	if err != nil {
		return nil, err
	}
	if minor > latestMinor || len(packet.protocolOptions) > 0 {
		message, start := Begin(nil, 'v')
		message = binary.BigEndian.AppendUint32(message, 3<<16|min(minor, latestMinor))
		message = binary.BigEndian.AppendUint32(message, uint32(len(packet.protocolOptions)))
		for _, name := range packet.protocolOptions {
			message = append(append(message, name...), 0)
		}
		if _, err := n.conn.Write(End(message, start)); err != nil {
			return nil, err
		}
	}
	return packet.startup(minor)
}
