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
	if _, inherits := d.Leave("c"); inherits {
		t.Error("a follower left an heir")
	}
	if heir, _ := d.Leave("a"); heir != "b" || !slices.Equal(d.All(), []string{"b", "d"}) {
		t.Errorf("the heir is %q, among %v", heir, d.All())
	}
	if woken := d.Reached("b"); !slices.Equal(woken, []string{"d"}) || d.Down() {
		t.Errorf("success woke %v", woken)
	}
}
