package wire

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
)

const alpnProtocol = "postgresql"

// ServerCertificate returns the certificate that Negotiate presented on conn,
// which channel binding needs, or nil if conn does not use TLS.
func ServerCertificate(conn net.Conn) *x509.Certificate {
	for {
		switch layer := conn.(type) {
		case *tlsTransport:
			return layer.presented
		case interface{ NetConn() net.Conn }:
			conn = layer.NetConn()
		default:
			return nil
		}
	}
}

// tlsTransport lies between TLS and the socket. After the handshake it only passes bytes on.
type tlsTransport struct {
	net.Conn
	unread    []byte // the start of a direct handshake, which was read to recognise it
	presented *x509.Certificate
}

func newTLSServer(conn net.Conn, unread []byte, config *tls.Config) *tls.Conn {
	transport := &tlsTransport{Conn: conn, unread: unread}
	return tls.Server(transport, transport.adapt(config))
}

// NetConn returns the connection that was given to Negotiate.
func (t *tlsTransport) NetConn() net.Conn { return t.Conn }

func (t *tlsTransport) Read(p []byte) (int, error) {
	if len(t.unread) == 0 {
		return t.Conn.Read(p)
	}
	n := copy(p, t.unread)
	t.unread = t.unread[n:]
	return n, nil
}

// adapt makes a configuration that notes which certificate is presented:
// crypto/tls does not tell, and a reload may change it at any time.
func (t *tlsTransport) adapt(config *tls.Config) *tls.Config {
	adapted := config.Clone()
	adapted.NextProtos = []string{alpnProtocol}
	// A resumed session presents no certificate. Postgres does not resume either.
	adapted.SessionTicketsDisabled = true
	adapted.Certificates = nil
	adapted.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		certificate, err := chooseCertificate(config, hello)
		if err != nil {
			return nil, err
		}
		if t.presented = certificate.Leaf; t.presented == nil && len(certificate.Certificate) > 0 {
			t.presented, err = x509.ParseCertificate(certificate.Certificate[0])
		}
		return certificate, err
	}
	if config.GetConfigForClient != nil {
		adapted.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := config.GetConfigForClient(hello)
			if chosen == nil || err != nil {
				return nil, err
			}
			return t.adapt(chosen), nil
		}
	}
	return adapted
}

func chooseCertificate(config *tls.Config, hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if config.GetCertificate != nil {
		if certificate, err := config.GetCertificate(hello); certificate != nil || err != nil {
			return certificate, err
		}
	}
	if len(config.Certificates) == 0 {
		return nil, errors.New("no certificate is configured")
	}
	for i := range config.Certificates {
		if hello.SupportsCertificate(&config.Certificates[i]) == nil {
			return &config.Certificates[i], nil
		}
	}
	return &config.Certificates[0], nil
}
