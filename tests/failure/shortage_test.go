//go:build linux

package failure

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func dialOnce(t *testing.T, from side, ln *conn.Listener) error {
	_, err := conn.Dial(bed.Context(t), from.Reactor, ln.Addr().String(), conn.Config{NoRetry: true})
	return err
}

func TestFullCQIsJoinedByAnotherOrNewcomersAreRefused(t *testing.T) {
	testenv.CheckLeaks(t)
	const perCQ = 6
	client, server := plainSide(t), newSide(t, faulttest.Script{Describe: smallCQs})
	ln := bed.Listen(t, server.Reactor, echo)
	var ends []bed.End
	for range 2 * perCQ {
		ends = append(ends, dial(t, client, ln.Addr().String(), conn.Config{NoRetry: true}))
	}
	live := server.faults.Live()
	if live.CQs != 2 {
		t.Fatalf("%d connections have %d CQs", len(ends), live.CQs)
	}
	for _, lacking := range []string{"CreateCQ", "CreateSRQ", "CreateQP"} {
		server.faults.SetScript(faulttest.Script{Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
			if name == lacking {
				return syscall.ENOMEM
			}
			return nil
		}})
		err := dialOnce(t, client, ln)
		rejected, ok := errors.AsType[*conn.RejectedError](err)
		if !ok || rejected.Final || !strings.Contains(rejected.Reason, "no room") {
			t.Errorf("when %s fails, a dial gets %v", lacking, err)
		}
		stillEchoes(t, ends[0], ends[perCQ])
	}
	server.faults.SetScript(faulttest.Script{})
	ends = append(ends, dial(t, client, ln.Addr().String(), conn.Config{NoRetry: true}))
	stillEchoes(t, ends...)
	bed.Must(t, ln.Shutdown(bed.Context(t)))
	server.idle(t, 0)
}

// takeDescriptors lowers the process's limit, and opens all that it leaves.
func takeDescriptors(t *testing.T) (taken []int) {
	bed.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}))
	for {
		fd, err := syscall.Dup(syscall.Stderr)
		if errors.Is(err, syscall.EMFILE) {
			return taken
		}
		bed.Must(t, err)
		taken = append(taken, fd)
	}
}

func TestRunningOutOfDescriptorsRefusesNewcomersAndSparesTheRest(t *testing.T) {
	if !isolated(t) {
		return
	}
	client, server, worker := plainSide(t), plainSide(t), plainSide(t)
	// On kernel devices, only handing a request to another reactor takes a descriptor.
	p := connect(t, client, server, conn.Config{}, conn.Config{OnMessage: bed.Echo, Spread: []*reactor.Reactor{worker.Reactor}})
	embedded := client.Provider() == iwarp.Provider{}.Name()
	taken := takeDescriptors(t)

	err := dialOnce(t, client, p.Listener)
	if err == nil || errors.Is(err, syscall.EMFILE) != embedded {
		t.Errorf("with no descriptor, a dial gets %v", err)
	}
	if embedded {
		bed.Must(t, syscall.Close(taken[0]))
		taken = taken[1:]
		err := dialOnce(t, client, p.Listener)
		if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("with none for the listener, a dial gets %v", err)
		}
	}
	cfg := conn.Config{}
	patient := bed.End{Recorder: bed.Record(&cfg)}
	_, err = conn.Start(bed.Context(t), client.Reactor, p.Listener.Addr().String(), cfg)
	bed.Must(t, err)
	rests(t)
	stillEchoes(t, p.Client)

	for _, fd := range taken {
		bed.Must(t, syscall.Close(fd))
	}
	patient.Conn = bed.Receive(t, patient.Opened)
	stillEchoes(t, patient, p.Client)
}

// rests waits for a stretch in which the process hardly runs, which never comes
// while a loop spins.
func rests(t *testing.T) {
	t.Helper()
	busy := func() time.Duration {
		var usage syscall.Rusage
		bed.Must(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	stretch := brief(200)
	bed.Until(t, "the loops are at rest", func() bool {
		before := busy()
		time.Sleep(stretch)
		return busy()-before < stretch/10
	})
}
