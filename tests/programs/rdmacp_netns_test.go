//go:build linux && netns

package programs

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// measuring asks also for the tests that measure speed or take long.
var measuring = os.Getenv("RDMAREACTOR_TEST_MEASURE") != ""

const (
	firstAddr  = netns.FarAddr + ":7475"
	secondAddr = netns.SecondFarAddr + ":7475"
	bothAddrs  = firstAddr + "," + secondAddr
)

func serveFar(t *testing.T, file string) *netns.TwoLinks {
	l := netns.NewTwoLinks(t)
	serve := rdmacpWords(t, "serve", ":7475", "-no-auth", file)
	l.Command(serve[0], serve[1:]...).Start().Listening()
	return l
}

func TestRdmacpLinksShareByTheirRates(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		file, out := newFile(t, "file", 12<<20), newOut(t)
		l := serveFar(t, file)
		l.Limit(0, 10)
		l.Limit(1, 40)
		links := copies(t, rdmacpGet(t, bothAddrs, "file", out), file, out)
		if links[0] == 0 || links[1] < 2*links[0] {
			t.Errorf("links of 10 and 40 Mbit/s carried %v", links)
		}
	})
}

func TestRdmacpLinksAreCutInMidCopy(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		const size = 256 << 20
		file, out := newFile(t, "file", size), newOut(t)
		l := serveFar(t, file)
		l.Limit(0, 40)
		l.Limit(1, 40)
		p := rdmacpGet(t, bothAddrs, "file", out)
		reaches(t, out, 2<<20)
		cut := time.Now()
		l.Silence(0)
		info, err := os.Stat(partOf(out))
		bed.Must(t, err)
		// No more than 32 MiB are asked for beyond a piece that is missing, so this needs
		// the slices that the link had.
		l.Limit(1, 1000)
		reaches(t, out, int(info.Size())+36<<20)
		t.Logf("the file grew again within %v", time.Since(cut))
		if measuring && time.Since(cut) > 2*time.Second {
			t.Error("want 2 s")
		}
		p.Await(&p.Err, firstAddr)

		// Only the link that returns can finish the copy.
		under(t, "ip link set near1 down; :").Succeeds()
		l.Restore(0, 1000)
		links := copies(t, p, file, out)
		if !isAbout(links[0]+links[1], size) {
			t.Errorf("the links carried %v", links)
		}
		process.Contains(t, p.Out.String(), "it is down")
	})
}

func TestRdmacpFullDisk(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		file, out := newFile(t, "file", 8<<20), newOut(t)
		server, addrs := rdmacpServe(t, file)
		script := fmt.Sprintf(`mount -t tmpfs -o size=3m none %[1]s
			! "$@" || exit 9; test ! -e %[2]s
			mount -o remount,size=9m %[1]s; "$@"; cmp %[2]s %[3]s`, filepath.Dir(out), out, file)
		p := commandOf(t, append([]string{"unshare", "--mount", "sh", "-ec", script, "sh"}, rdmacpWords(t, "get", addrs, "file", out)...)).Start()
		p.Fails(0, "no space left on device", "resuming with")
		stop(server)
	})
}

func TestRdmacpMeasureLinksAddUp(t *testing.T) {
	if !measuring {
		t.Skip("it measures speed; set RDMAREACTOR_TEST_MEASURE")
	}
	netns.Run(t, func(t *testing.T) {
		const size = 64 << 20
		file := newFile(t, "file", size)
		l := serveFar(t, file)
		rate := func(megabits ...int) float64 {
			for link, each := range megabits {
				l.Limit(link, each)
			}
			out, start := newOut(t), time.Now()
			p := rdmacpGet(t, strings.Join([]string{firstAddr, secondAddr}[:len(megabits)], ","), "file", out)
			p.Succeeds()
			took := time.Since(start)
			t.Logf("%v Mbit/s: %v, of which %s", megabits, took, regexp.MustCompile("total.*").FindString(p.Out.String()))
			copies(t, p, file, out)
			return size / took.Seconds()
		}
		one := rate(200)
		equal, unequal := rate(200, 200)/one, rate(200, 50)/(one+rate(50))
		t.Logf("two equal links: %.2f times one; unequal links: %.2f of their sum", equal, unequal)
		if equal < 1.8 || unequal < 0.85 {
			t.Error("want 1.8 and 0.85")
		}
	})
}

func TestRdmacpMeasureFileOver4GiB(t *testing.T) {
	if !measuring {
		t.Skip("it writes 4 GiB; set RDMAREACTOR_TEST_MEASURE")
	}
	file, out := newFile(t, "file", 1<<20), newOut(t)
	f, err := os.OpenFile(file, os.O_WRONLY, 0)
	bed.Must(t, err)
	defer f.Close()
	_, err = f.WriteAt(bed.Payload(1, 3<<20), 4<<30-1000)
	bed.Must(t, err)
	_, addrs := rdmacpServe(t, file)
	p := rdmacpGet(t, addrs, "file", out)
	copies(t, p, file, out)
	t.Log(&p.Out)
}

func TestRdmacpMeasureBadLinkAgainstDeadOne(t *testing.T) {
	if !measuring {
		t.Skip("it measures speed; set RDMAREACTOR_TEST_MEASURE")
	}
	netns.Run(t, func(t *testing.T) {
		file := newFile(t, "file", 64<<20)
		l := serveFar(t, file)
		l.Limit(1, 200)
		// The time is the copy's own, without the wait for a link that does not come up.
		copyWith := func(queue string) time.Duration {
			l.Shell("tc qdisc replace dev far0 root %s", queue)
			out := newOut(t)
			p := rdmacpGet(t, bothAddrs, "file", out)
			copies(t, p, file, out)
			took, err := time.ParseDuration(regexp.MustCompile(`total.* in (\S+),`).FindStringSubmatch(p.Out.String())[1])
			bed.Must(t, err)
			return took
		}
		dead := copyWith("pfifo limit 0")
		for name, queue := range map[string]string{
			"drops full packets": "tbf rate 200mbit burst 1400 limit 1mb",
			"drops bursts":       "tbf rate 200mbit burst 3100 limit 3100",
			"is very slow":       "tbf rate 200kbit burst 4kb limit 1mb",
		} {
			ratio := copyWith(queue).Seconds() / dead.Seconds()
			t.Logf("beside a link that %s: %.2f times the %v beside a dead one", name, ratio, dead)
			if ratio > 1.15 {
				t.Error("want 1.15")
			}
		}
	})
}
