package waterfall

import (
	"encoding/xml"
	"strings"
	"testing"
	"time"
)

func sample() []Section {
	span := func(name, id, parent string, from, to int64) Span {
		return Span{name, id, parent, time.UnixMicro(from), time.UnixMicro(to)}
	}
	return Arrange([]Span{
		span("A → B", "1", "c", 0, 80), span("B → <C>", "2", "c", 80, 320), span("rdma.connect", "c", "0", 0, 320),
		span("D → E", "3", "a", 160, 160), span("rdma.accept", "a", "c", 160, 240),
		// The server closes first.
		span("rdma.close", "s", "a", 9000, 10000), span("rdma.close", "k", "c", 10000, 11000),
	})
}

func TestTextPutsEachSpanOnItsSectionsAxis(t *testing.T) {
	const want = `opening                                        0                         320 µs
  client: rdma.connect                 320 µs  ████████████████████████████████
  ├ A → B                             80.0 µs  ▬▬▬▬▬▬▬▬························
  └ B → <C>                            240 µs  ········▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬▬
  server: rdma.accept                 80.0 µs  ················████████········
  └ D → E                                0 µs  ················|···············

closing                                        0                        2.00 ms
  client: rdma.close                  1.00 ms  ················████████████████
  server: rdma.close                  1.00 ms  ████████████████················
`
	got := Text(sample(), false)
	if got != want {
		t.Errorf("got\n%s", got)
	}
}

func TestServerIsFoundAmongTheAttemptsOfARace(t *testing.T) {
	sections := Arrange([]Span{
		{Name: "rdma.accept", ID: "lost", Parent: "r"}, {Name: "rdma.race", ID: "r", Parent: "c"}, {Name: "rdma.connect", ID: "c", Parent: "0"},
		{Name: "D → E", ID: "1", Parent: "won"}, {Name: "rdma.accept", ID: "won", Parent: "r"}, {Name: "rdma.close", ID: "s", Parent: "won"},
	})
	got := Text(sections, false)
	if !strings.Contains(got, "D → E") || !strings.Contains(got, "server: rdma.close") {
		t.Errorf("got\n%s", got)
	}
}

func TestSVGIsWellFormed(t *testing.T) {
	var picture struct {
		Texts []string   `xml:"text"`
		Rects []struct{} `xml:"rect"`
	}
	err := xml.Unmarshal([]byte(SVG(sample())), &picture)
	if err != nil {
		t.Fatal(err)
	}
	texts := strings.Join(picture.Texts, "\n")
	if !strings.Contains(texts, "B → <C>") || len(picture.Rects) != 1+7 {
		t.Errorf("%d rectangles, and the texts\n%s", len(picture.Rects), texts)
	}
}
