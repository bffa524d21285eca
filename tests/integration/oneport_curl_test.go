//go:build linux && (netns || rdmavm)

package integration

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

// curl returns a client that wants its output to be the given one.
func curl(t *testing.T, port sharedPort, path, input, want string, args ...string) func() error {
	args = append([]string{"--disable", "--silent", "--show-error", "--noproxy", "*", schemeOf(port.secure) + port.addr + path}, args...)
	if port.secure != nil {
		identity := port.secure.Certificates[0]
		key, err := x509.MarshalPKCS8PrivateKey(identity.PrivateKey)
		bed.Must(t, err)
		file := filepath.Join(t.TempDir(), "client.pem")
		text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: identity.Certificate[0]}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
		bed.Must(t, os.WriteFile(file, text, 0o600))
		// The other clients check the server's certificate.
		args = append(args, "--cert", file, "--insecure")
	}
	return func() error {
		cmd := exec.CommandContext(bed.Context(t), "curl", args...)
		cmd.Stdin = strings.NewReader(input)
		output, err := cmd.CombinedOutput()
		if err != nil || string(output) != want {
			return fmt.Errorf("curl printed %q, not %q: %w", output, want, err)
		}
		return nil
	}
}

func TestCurlSharesAStreamListenersPort(t *testing.T) {
	eachSharedPort(t, serveHTTPAndGRPC, func(t *testing.T, port sharedPort) {
		useAtOnce(t, append(port.clients, curl(t, port, "/", "", "plain"))...)
	})
}

func TestCurlSharesAGRPCServersPort(t *testing.T) {
	// These are an empty request, and a reply whose status is SERVING, each behind its length.
	const request, reply = "\x00\x00\x00\x00\x00", "\x00\x00\x00\x00\x02\x08\x01"
	eachSharedPort(t, serveBothKindsOfGRPC, func(t *testing.T, port sharedPort) {
		check := curl(t, port, "/grpc.health.v1.Health/Check", request, reply,
			"--http2-prior-knowledge", "--header", "content-type: application/grpc", "--data-binary", "@-")
		useAtOnce(t, append(port.clients, check)...)
	})
}
