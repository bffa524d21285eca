//go:build linux

package integration

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func selfSigned(t *testing.T, name string) ([]tls.Certificate, *x509.CertPool) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(rand.Reader)
	testbed.Must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{testenv.Addr().AsSlice()},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	testbed.Must(t, err)
	leaf, err := x509.ParseCertificate(der)
	testbed.Must(t, err)
	trust := x509.NewCertPool()
	trust.AddCert(leaf)
	return []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}, trust
}

func mutualTLS(t *testing.T) (server, client *tls.Config) {
	t.Helper()
	serverChain, trustServer := selfSigned(t, "server")
	clientChain, trustClient := selfSigned(t, "client")
	return &tls.Config{Certificates: serverChain, ClientCAs: trustClient, ClientAuth: tls.RequireAndVerifyClientCert},
		&tls.Config{Certificates: clientChain, RootCAs: trustServer, ServerName: testenv.Addr().String()}
}

// answerTLS reads a request to its end, and returns it after the client's name.
func answerTLS(ln net.Listener) error {
	c, err := ln.Accept()
	if err != nil {
		return err
	}
	defer c.Close()
	request, err := io.ReadAll(c)
	if err != nil {
		return err
	}
	name := c.(*tls.Conn).ConnectionState().PeerCertificates[0].Subject.CommonName
	_, err = c.Write(append([]byte(name), request...))
	return err
}

func TestMutualTLS(t *testing.T) {
	serverTLS, clientTLS := mutualTLS(t)
	ln, dial := network(t)
	defer ln.Close()
	ask := func(request []byte) (answer []byte, clientErr, serverErr error) {
		served := make(chan error, 1)
		go func() { served <- answerTLS(tls.NewListener(ln, serverTLS)) }()
		plain, err := dial(testbed.Context(t), ln.Addr().String())
		testbed.Must(t, err)
		c := tls.Client(plain, clientTLS)
		defer c.Close()
		_, writeErr := c.Write(request)
		closeErr := c.CloseWrite()
		answer, readErr := io.ReadAll(c)
		return answer, errors.Join(writeErr, closeErr, readErr), testbed.Receive(t, served)
	}

	request := testbed.Payload(1, 300<<10)
	answer, clientErr, serverErr := ask(request)
	testbed.Must(t, errors.Join(clientErr, serverErr))
	if !bytes.Equal(answer, append([]byte("client"), request...)) {
		t.Errorf("the answer of %d bytes is wrong", len(answer))
	}

	// The server's alert is written just before it closes, and must arrive.
	clientTLS.Certificates = nil
	_, clientErr, serverErr = ask(nil)
	if serverErr == nil || clientErr == nil || !strings.Contains(clientErr.Error(), "certificate required") {
		t.Errorf("without a certificate the client got %v, and the server %v", clientErr, serverErr)
	}
}
