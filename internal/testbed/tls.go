package testbed

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"testing"
	"time"
)

// Certificate returns a self-signed certificate for a name or IP addresses, and a pool
// that trusts it alone.
func Certificate(t testing.TB, commonName string, hosts ...string) (tls.Certificate, *x509.CertPool) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(rand.Reader)
	Must(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: commonName}, NotAfter: time.Now().Add(24 * time.Hour)}
	for _, host := range hosts {
		ip := net.ParseIP(host)
		if ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	Must(t, err)
	leaf, err := x509.ParseCertificate(der)
	Must(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(leaf)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}, pool
}

// MutualTLS returns the configs of a client called "client", and of a server called
// "server" on the given hosts.
func MutualTLS(t testing.TB, hosts ...string) (client, server *tls.Config) {
	t.Helper()
	ours, clients := Certificate(t, "client")
	theirs, servers := Certificate(t, "server", hosts...)
	return &tls.Config{Certificates: []tls.Certificate{ours}, RootCAs: servers},
		&tls.Config{Certificates: []tls.Certificate{theirs}, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert}
}
