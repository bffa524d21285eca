//go:build linux && capture

package network

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// sizes cover every amount of padding, and messages of several frames.
var sizes = []int{1, 2, 3, 4, 1000, 4097, 150_001}

// record captures what traffic sends to and from one loopback port, until both
// ends have closed.
func record(t *testing.T, port uint16, traffic func()) (file string) {
	file = filepath.Join(t.TempDir(), "iwarp.pcapng")
	filter := fmt.Sprintf("host 127.0.0.1 and tcp port %d", port)
	// dumpcap is the part of tshark that captures, and names its file once it does.
	dumpcap := process.New(t, "dumpcap", "-q", "-p", "-i", "lo", "-f", filter, "-B", "32", "-a", "duration:300", "-w", "-")
	live := process.New(t, "tshark", "-n", "-l", "-r", "-", "-w", file, "-P", "-T", "fields", "-e", "tcp.flags.fin")
	r, w, err := os.Pipe()
	bed.Must(t, err)
	dumpcap.Cmd.Stdout, live.Cmd.Stdin = w, r
	dumpcap.Start()
	live.Start()
	_, _ = r.Close(), w.Close()
	dumpcap.Await(&dumpcap.Err, "File: ")
	traffic()
	bed.Until(t, "both FINs are captured", func() bool {
		out := live.Out.String()
		return strings.Count(out, "1")+strings.Count(out, "True") >= 2
	})
	dumpcap.Signal(os.Interrupt)
	dumpcap.Succeeds()
	live.Succeeds()
	return file
}

// decode runs tshark on a capture.
func decode(t *testing.T, file string, args ...string) string {
	t.Helper()
	return process.New(t, "tshark", append([]string{
		"-n", "-r", file,
		// The ports are random, and may be another protocol's.
		"-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE",
		// The payloads are random, and belong to no protocol above RDMA.
		"--disable-protocol", "rpcordma", "--disable-protocol", "smb_direct",
	}, args...)...).Start().Succeeds()
}

// exchange has the dialler Send, Write and Read each size once.
func exchange(t *testing.T, client, server bed.End) {
	register := func(mem []byte, access conn.Access) *conn.Region {
		region, err := conn.Register(mem, access)
		bed.Must(t, err)
		t.Cleanup(func() { _ = region.Close() })
		return region
	}
	for seed, size := range sizes {
		data := register(bed.Payload(seed, size), 0)
		bed.Must(t, client.Send(data.Bytes()))
		server.Expect(t, data.Bytes())

		remote, err := server.Describe(bed.Context(t), register(make([]byte, size), conn.RemoteRead|conn.RemoteWrite).All())
		bed.Must(t, err)
		back := register(make([]byte, size), conn.LocalWrite)
		bed.Must(t, client.Write(bed.Context(t), remote, 0, data.All()))
		bed.Must(t, client.Read(bed.Context(t), remote, 0, back.All()))
		if !bytes.Equal(back.Bytes(), data.Bytes()) {
			t.Errorf("%d bytes were not read as they were written", size)
		}
	}
	bed.Must(t, client.Close())
	bed.Must(t, bed.Receive(t, server.Closed))
}

func TestTsharkDecodesOurFrames(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{CRC: true}})
	raw := &conn.RawConfig{ReceiveSize: sizes[len(sizes)-1], ReceiveDepth: 2}
	clientCfg, serverCfg := conn.Config{Raw: raw}, conn.Config{Raw: raw}
	client, server := bed.End{Recorder: bed.Record(&clientCfg)}, bed.End{Recorder: bed.Record(&serverCfg)}
	ln, err := conn.Listen(r, "127.0.0.1:0", serverCfg)
	bed.Must(t, err)
	file := record(t, ln.Addr().Port(), func() {
		client.Conn = bed.Dial(t, r, ln, clientCfg)
		server.Conn = bed.Receive(t, server.Opened)
		exchange(t, client, server)
	})

	bad := decode(t, file, "-Y", "_ws.malformed || _ws.expert.severity == error || tcp.analysis.lost_segment")
	if bad != "" {
		t.Errorf("malformed or missing packets:\n%s", bad)
	}
	detail := decode(t, file, "-O", "iwarp_mpa")
	process.Contains(t, detail, "Request frame header", "Reply frame header", "CRC flag: True")
	frames := readFrames(t, file)
	good := strings.Count(detail, "(Good CRC32)")
	if good != len(frames) || strings.Contains(detail, "Bad CRC32") {
		t.Errorf("%d of %d frames have a good CRC", good, len(frames))
	}

	// Whatever tshark passed over would be missing here.
	for name, opcode := range map[string]int{"Write": 0, "Read Response": 2, "Send": 3} {
		got := messageSizes(frames, opcode)
		if !slices.Equal(got, sizes) {
			t.Errorf("the %s messages have %v bytes, want %v", name, got, sizes)
		}
	}
	// Beside each Read there is an empty one, which proves that a Write has arrived.
	requests := messageSizes(frames, 1)
	if !slices.Equal(requests, slices.Repeat([]int{28}, 2*len(sizes))) {
		t.Errorf("the Read Requests have %v bytes", requests)
	}
}

// frame is an FPDU as tshark understood it.
type frame struct {
	opcode, payload int
	last            bool
}

func readFrames(t *testing.T, file string) (frames []frame) {
	number := func(text string) int {
		n, err := strconv.ParseInt(text, 0, 32)
		bed.Must(t, err)
		return int(n)
	}
	set := func(text string) bool {
		on, err := strconv.ParseBool(text)
		bed.Must(t, err)
		return on
	}
	for line := range strings.Lines(decode(t, file, "-Y", "iwarp_rdma", "-T", "fields",
		"-e", "iwarp_rdma.opcode", "-e", "iwarp_mpa.ulpdulength", "-e", "iwarp_ddp.tagged_flag", "-e", "iwarp_ddp.last_flag")) {
		// Each column lists its field for all the frames in a packet.
		var columns [][]string
		for _, column := range strings.Fields(line) {
			columns = append(columns, strings.Split(column, ","))
		}
		for i, opcode := range columns[0] {
			header := 18
			if set(columns[2][i]) {
				header = 14
			}
			frames = append(frames, frame{number(opcode), number(columns[1][i]) - header, set(columns[3][i])})
		}
	}
	return frames
}

// messageSizes leaves out empty messages, such as the ready-to-receive.
func messageSizes(frames []frame, opcode int) (found []int) {
	size := 0
	for _, f := range frames {
		if f.opcode != opcode {
			continue
		}
		size += f.payload
		if f.last && size > 0 {
			found, size = append(found, size), 0
		}
	}
	return found
}
