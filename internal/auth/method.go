package auth

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"

	"github.com/pgherald/pgherald/internal/auth/hba"
	"github.com/pgherald/pgherald/wire"
)

// methods gives the rule that a mode applies to every client.
var methods = map[string]hba.Rule{
	SCRAM:    {Method: hba.SCRAM},
	MD5:      {Method: hba.MD5},
	Password: {Method: hba.Password},
	Trust:    {Method: hba.Trust},
	Cert:     {Method: hba.Cert, ClientCert: hba.VerifyFull},
}

// chooseRule decides how the client must prove who it is, or refuses it.
func (l *login) chooseRule() (hba.Rule, error) {
	if l.rules.mode != HBA {
		return methods[l.rules.mode], nil
	}
	client := hba.Client{TLS: wire.ServerCertificate(l.conn) != nil, User: l.user}
	if l.database == consoleDatabase && l.rules.consoleAlias != "" {
		// A rule about the console must hold under both of its names.
		client.Databases = []string{consoleDatabase, l.rules.consoleAlias}
	} else if l.alias != "" {
		client.Databases = []string{l.alias}
	}
	host := "[local]"
	if peer, isTCP := l.conn.RemoteAddr().(*net.TCPAddr); isTCP {
		client.Address = peer.AddrPort().Addr().Unmap()
		host = client.Address.String()
	}
	rule := l.rules.hba.Match(client)
	if rule != nil && rule.Method != hba.Reject {
		return *rule, nil
	}

	encryption := "no encryption"
	if client.TLS {
		encryption = "SSL encryption"
	}
	connection, who := "connection", fmt.Sprintf(`host "%s", user "%s", database "%s", %s`, host, l.user, l.alias, encryption)
	if l.alias == "" {
		connection, who = "replication connection", fmt.Sprintf(`host "%s", user "%s", %s`, host, l.user, encryption)
	}
	if rule != nil {
		return *rule, fmt.Errorf("%w: line %d of auth_hba_file", wire.Errorf("28000", "pg_hba.conf rejects %s for %s", connection, who), rule.Line)
	}
	if l.alias == "" {
		who = connection + " from " + who
	}
	return hba.Rule{}, fmt.Errorf("%w: no line of auth_hba_file matches", wire.Errorf("28000", "no pg_hba.conf entry for %s", who))
}

// clientCertificate returns nil unless the TLS handshake verified one.
func clientCertificate(conn net.Conn) *x509.Certificate {
	if secured, isTLS := conn.(*tls.Conn); isTLS {
		if chains := secured.ConnectionState().VerifiedChains; len(chains) > 0 {
			return chains[0][0]
		}
	}
	return nil
}

func (l *login) checkCertificate(rule hba.Rule) error {
	if rule.ClientCert == "" {
		return nil
	}
	certificate := clientCertificate(l.conn)
	if certificate == nil {
		return wire.Errorf("28000", "connection requires a valid client certificate")
	}
	if name := certificate.Subject.CommonName; rule.ClientCert == hba.VerifyFull && name != l.user {
		return fmt.Errorf("%w: the certificate's common name is %q", wire.Errorf("28000", `certificate authentication failed for user "%s"`, l.user), name)
	}
	return nil
}
