//go:build linux

package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"os"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const defaultAddr = "127.0.0.1:7475"

// addressList is a flag of addresses with commas between them. It may be repeated.
type addressList []string

func (l *addressList) String() string { return strings.Join(*l, ",") }

func (l *addressList) Set(text string) error {
	*l = append(*l, strings.Split(text, ",")...)
	return nil
}

func (l addressList) orDefault() []string {
	if len(l) == 0 {
		return []string{defaultAddr}
	}
	return l
}

// tlsFlags name PEM files.
type tlsFlags struct{ cert, key, ca string }

func (f *tlsFlags) define(flags *flag.FlagSet, caUsage string) {
	flags.StringVar(&f.cert, "cert", "", "use TLS, and show the certificate in this PEM `FILE`")
	flags.StringVar(&f.key, "key", "", "the PEM `FILE` with the certificate's private key (default that of -cert)")
	flags.StringVar(&f.ca, "ca", "", caUsage)
}

// config returns nil if no flag asks for TLS. It suits both ends.
func (f *tlsFlags) config() (*tls.Config, error) {
	switch {
	case *f == tlsFlags{}:
		return nil, nil
	case f.cert == "" && f.key != "":
		return nil, cmdline.Usagef("-key needs -cert")
	}
	cfg := new(tls.Config)
	if f.cert != "" {
		pair, err := tls.LoadX509KeyPair(f.cert, cmp.Or(f.key, f.cert))
		if err != nil {
			return nil, fmt.Errorf("-cert and -key: %w", err)
		}
		cfg.Certificates = []tls.Certificate{pair}
	}
	if f.ca == "" {
		return cfg, nil
	}
	authorities, err := os.ReadFile(f.ca)
	if err != nil {
		return nil, fmt.Errorf("-ca: %w", err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("-ca: %s holds no PEM certificate", f.ca)
	}
	cfg.RootCAs, cfg.ClientCAs, cfg.ClientAuth = pool, pool, tls.RequireAndVerifyClientCert
	return cfg, nil
}
