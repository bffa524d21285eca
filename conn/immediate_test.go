//go:build linux

package conn_test

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func TestDialThatNeedsImmediateDataSendsNothingWithoutIt(t *testing.T) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testbed.Must(t, err)
	defer ln.Close()
	r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	_, err = conn.Dial(testbed.Context(t), r, ln.Addr().String(), conn.Config{Raw: &conn.RawConfig{Immediate: true}})
	if !errors.Is(err, errors.ErrUnsupported) || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	testbed.Must(t, ln.SetDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = ln.Accept()
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the peer was reached: %v", err)
	}
}
