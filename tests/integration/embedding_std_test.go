//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/rpc"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func TestHTTP(t *testing.T) {
	for major, allow := range map[int]func(*http.Protocols, bool){1: (*http.Protocols).SetHTTP1, 2: (*http.Protocols).SetUnencryptedHTTP2} {
		t.Run(fmt.Sprint("version ", major), func(t *testing.T) {
			ln, dial := network(t)
			protocols := new(http.Protocols)
			allow(protocols, true)
			waiting, abandoned := make(chan struct{}), make(chan struct{})
			mux := http.NewServeMux()
			mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				w.Header().Set("Peer", r.RemoteAddr)
				_, _ = w.Write(body)
			})
			mux.HandleFunc("/wait", func(_ http.ResponseWriter, r *http.Request) {
				close(waiting)
				<-r.Context().Done()
				close(abandoned)
			})
			server := http.Server{Handler: mux, Protocols: protocols, ReadTimeout: 2 * testenv.Patience}
			served := make(chan error, 1)
			go func() { served <- server.Serve(ln) }()
			client := http.Client{Timeout: testenv.Patience, Transport: &http.Transport{
				Protocols: protocols, MaxConnsPerHost: 1,
				DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return dial(ctx, addr) },
			}}
			url := "http://" + ln.Addr().String()

			for _, size := range []int{0, 1, 5000, testbed.Scale(3<<20, 300<<10), 1} {
				want := testbed.Payload(size, size)
				response, err := client.Post(url+"/echo", "application/octet-stream", bytes.NewReader(want))
				testbed.Must(t, err)
				got, err := io.ReadAll(response.Body)
				testbed.Must(t, errors.Join(err, response.Body.Close()))
				host, _, _ := net.SplitHostPort(response.Header.Get("Peer"))
				if !bytes.Equal(got, want) || response.ProtoMajor != major || host != testenv.Addr().String() {
					t.Errorf("sent %d bytes; got %d over %s, seen from %q", size, len(got), response.Proto, host)
				}
			}

			ctx, cancel := context.WithCancel(t.Context())
			go func() {
				<-waiting
				cancel()
			}()
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/wait", nil)
			testbed.Must(t, err)
			_, requestErr := client.Do(request)
			if !errors.Is(requestErr, context.Canceled) {
				t.Errorf("a cancelled request gave %v", requestErr)
			}
			testbed.Receive(t, abandoned)

			testbed.Must(t, server.Shutdown(testbed.Context(t)))
			receiveErr := testbed.Receive(t, served)
			if !errors.Is(receiveErr, http.ErrServerClosed) {
				t.Errorf("Serve returned %v", receiveErr)
			}
		})
	}
}

type Mirror struct{}

func (Mirror) Reflect(request []byte, reply *[]byte) error {
	*reply = request
	if len(request) == 0 {
		return errors.New("nothing to reflect")
	}
	return nil
}

func TestNetRPC(t *testing.T) {
	ln, dial := network(t)
	defer ln.Close()
	server := rpc.NewServer()
	testbed.Must(t, server.Register(Mirror{}))
	go server.Accept(ln)
	c, err := dial(testbed.Context(t), ln.Addr().String())
	testbed.Must(t, err)
	client := rpc.NewClient(c)
	defer client.Close()

	const calls = 50
	done := make(chan *rpc.Call, calls)
	for i := range calls {
		client.Go("Mirror.Reflect", testbed.Payload(i, 1+i*i*20), new([]byte), done)
	}
	for range calls {
		call := testbed.Receive(t, done)
		if call.Error != nil || !bytes.Equal(call.Args.([]byte), *call.Reply.(*[]byte)) {
			t.Errorf("a call got another reply, or %v", call.Error)
		}
	}
	callErr := client.Call("Mirror.Reflect", []byte{}, new([]byte))
	if !errors.Is(callErr, rpc.ServerError("nothing to reflect")) {
		t.Errorf("got %v, want the handler's error", callErr)
	}
}
