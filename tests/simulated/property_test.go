package simulated

import (
	"cmp"
	"flag"
	"os"
	"strconv"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/trace"
	"pgregory.net/rapid"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// rapidDefaults make a run repeatable and quick, unless it is told otherwise.
var rapidDefaults = map[string]string{"seed": "1", "checks": "500", "steps": "120", "nofailfile": "true"}

func TestMain(m *testing.M) {
	for name, value := range rapidDefaults {
		if os.Getenv("RAPID_"+strings.ToUpper(name)) != "" {
			continue
		}
		err := flag.Set("rapid."+name, value)
		if err != nil {
			panic(err)
		}
	}
	m.Run()
}

// schedule is all that a world follows from. Each move is the seed of one action,
// so that leaving one out changes the others as little as can be.
type schedule struct {
	seed  uint64
	moves []uint64
}

func drawSchedule(t *rapid.T) (s schedule) {
	// One draw would often repeat, because rapid favours small numbers.
	for _, part := range rapid.SliceOfN(rapid.Uint64(), 6, 6).Draw(t, "seed") {
		s.seed = newRNG(s.seed, part).Uint64()
	}
	t.Repeat(map[string]func(*rapid.T){"move": func(t *rapid.T) {
		s.moves = append(s.moves, rapid.Uint64().Draw(t, "move"))
	}})
	return s
}

// numberedSchedule is one of an endless series that does not depend on rapid.
func numberedSchedule(number uint64) schedule {
	d := newRNG(number, 99)
	s := schedule{number, make([]uint64, d.IntN(250))}
	for i := range s.moves {
		s.moves[i] = d.Uint64()
	}
	return s
}

// profiles leaves half of the schedules to the fabric's own devices.
var profiles = []verbstest.Profile{"", "", "", "", "", verbstest.MLX5, verbstest.MLX5, verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA}

func (s schedule) play(tracers trace.TracerProvider) *world {
	d := newRNG(s.seed, 2)
	transport, profile := oneOf(d, verbs.RoCE, verbs.RoCE, verbs.IWARP), oneOf(newRNG(s.seed, 4), profiles...)
	w := newWorld(s.seed, cmp.Or(profile.Transport(), transport), tracers)
	if profile != "" {
		w.holdTo(profile)
	} else if transport == verbs.RoCE && newRNG(s.seed, 5).oneIn(3) {
		w.addFallbacks()
	}
	w.play(func() {
		w.setUp(d)
		for _, move := range s.moves {
			d := newRNG(s.seed, move*0x9e3779b97f4a7c15+3)
			oneOf(d, w.actions...).take(w, d)
			w.checkCredits()
			if w.failure != nil {
				return
			}
		}
	})
	return w
}

func TestRandomSchedules(t *testing.T) {
	var schedules, opens, messages, fallbacks int
	byProfile := map[verbstest.Profile]int{}
	rapid.Check(t, func(t *rapid.T) {
		w := drawSchedule(t).play(nil)
		if w.failure != nil {
			t.Logf("the history, in simulated seconds:\n%s", w.story())
			t.Fatal(w.failure)
		}
		schedules, opens = schedules+1, opens+len(w.sessions)
		for _, s := range w.sessions {
			if s.Info().Fallback != nil {
				fallbacks++
			}
			messages += s.incoming().arrived
			byProfile[w.profile] += s.incoming().arrived
		}
	})
	t.Logf("%d schedules opened %d ends, %d by falling back, and delivered %d messages", schedules, opens, fallbacks, messages)
	// Near the deadline rapid stops, and calls that a pass.
	asked, _ := strconv.Atoi(flag.Lookup("rapid.checks").Value.String())
	if schedules < asked && !testing.Short() {
		t.Errorf("there was time for only %d of %d schedules; raise -timeout", schedules, asked)
	}
	if schedules >= 100 && (opens < schedules || messages < opens || fallbacks == 0) {
		t.Error("the schedules do too little to prove anything")
	}
	for _, profile := range profiles {
		if schedules >= 100 && byProfile[profile] == 0 {
			t.Errorf("no message was delivered under the profile %q", profile)
		}
	}
}

func TestSameSeedGivesSameHistory(t *testing.T) {
	told := map[string]bool{}
	for number := range uint64(60) {
		first, second := numberedSchedule(number).play(nil), numberedSchedule(number).play(nil)
		story := first.story()
		again := second.story()
		if again != story || first.steps != second.steps {
			t.Fatalf("schedule %d took %d steps:\n%s\nand then %d:\n%s", number, first.steps, story, second.steps, again)
		}
		if told[story] {
			t.Fatalf("schedule %d repeats an earlier one", number)
		}
		told[story] = true
	}
}
