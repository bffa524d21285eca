package destination

import (
	"slices"
	"testing"
)

func TestOneDialProbesWhileTheOthersWait(t *testing.T) {
	var d Destination[string]
	if d.Down() {
		t.Fatal("a destination that is up holds dials back")
	}
	if !d.Failed("a") || d.Failed("b") || d.Failed("c") || d.Failed("d") || !d.Failed("a") {
		t.Fatal("the first to fail is not the only probe")
	}
	_, inherits := d.Leave("c")
	if inherits {
		t.Error("a follower left an heir")
	}
	heir, _ := d.Leave("a")
	if heir != "b" || !slices.Equal(d.All(), []string{"b", "d"}) {
		t.Errorf("the heir is %q, among %v", heir, d.All())
	}
	woken := d.Reached("b")
	if !slices.Equal(woken, []string{"d"}) || d.Down() {
		t.Errorf("success woke %v", woken)
	}
}
