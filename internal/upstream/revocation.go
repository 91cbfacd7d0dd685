package upstream

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// checkRevocations makes config honour sslcrl and sslcrldir. As in libpq, the
// lists are read at each connection, and each issuer of the chain must have a current one.
func checkRevocations(config *tls.Config, file, dir string) error {
	if file == "" && dir == "" {
		return nil
	}
	roots := config.RootCAs
	if roots == nil {
		return errors.New("sslcrl and sslcrldir need sslrootcert, without which no certificate is checked")
	}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		lists, err := readRevocationLists(file, dir)
		if err != nil {
			return err
		}
		options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
		for _, certificate := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(certificate)
		}
		chains, err := state.PeerCertificates[0].Verify(options)
		if err != nil {
			return err
		}
		for i, chain := 0, chains[0]; i < len(chain); i++ {
			if err := checkNotRevoked(chain[i], chain[min(i+1, len(chain)-1)], lists); err != nil {
				return err
			}
		}
		return nil
	}
	_, err := readRevocationLists(file, dir)
	return err
}

func checkNotRevoked(certificate, issuer *x509.Certificate, lists []*x509.RevocationList) error {
	covered := false
	for _, list := range lists {
		if list.CheckSignatureFrom(issuer) != nil {
			continue
		}
		covered = covered || list.NextUpdate.IsZero() || time.Now().Before(list.NextUpdate)
		for _, entry := range list.RevokedCertificateEntries {
			if entry.SerialNumber.Cmp(certificate.SerialNumber) == 0 {
				return fmt.Errorf("the certificate of %q is revoked", certificate.Subject)
			}
		}
	}
	if !covered {
		return fmt.Errorf("sslcrl and sslcrldir hold no current revocation list of %q", issuer.Subject)
	}
	return nil
}

func readRevocationLists(file, dir string) (lists []*x509.RevocationList, err error) {
	var paths []string
	if dir != "" {
		// These are the names that openssl rehash gives.
		if paths, err = filepath.Glob(filepath.Join(dir, "*.r[0-9]*")); err != nil {
			return nil, fmt.Errorf("sslcrldir: %w", err)
		}
	}
	if file != "" {
		paths = append(paths, file)
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("sslcrl: %w", err)
		}
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if block.Type != "X509 CRL" {
				continue
			}
			list, err := x509.ParseRevocationList(block.Bytes)
			if err != nil {
				return nil, fmt.Errorf("sslcrl: %s: %w", path, err)
			}
			lists = append(lists, list)
		}
	}
	if len(lists) == 0 {
		return nil, errors.New("sslcrl and sslcrldir hold no revocation list in PEM")
	}
	return lists, nil
}
