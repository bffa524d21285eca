package flow

import "testing"

func TestFullQueueAlwaysHasACompletionComing(t *testing.T) {
	for _, depth := range []int{1, 2, 3, 4, 7, 128} {
		q := NewSlots[int](depth)
		q.posted, q.signalled, q.completed = 1<<32-9, 1<<32-9, 1<<32-9
		for range 20 {
			var signalled []uint32
			for q.FreeForData() > 0 {
				tag, signal := q.Take()
				if signal {
					signalled = append(signalled, tag)
				}
			}
			if len(signalled) == 0 || (depth >= 8 && q.Free() != reservedSlots) {
				t.Fatalf("depth %d: %d signalled requests and %d slots for control", depth, len(signalled), q.Free())
			}
			q.Complete(signalled[len(signalled)-1])
		}
	}
}

func TestCompletionFreesEverythingBeforeItAndNothingAfter(t *testing.T) {
	q := NewSlots[string](128)
	var tags []uint32
	for _, held := range []string{"a", "b", "c"} {
		tag, _ := q.Take()
		q.Hold(held)
		tags = append(tags, tag)
		if held == "b" {
			q.Signal()
		}
	}
	if !q.NeedsSignal() {
		t.Error("nothing would ever free c")
	}
	for _, tag := range []uint32{tags[2] + 50, tags[1], tags[0], tags[1]} {
		q.Complete(tag)
	}
	freed := ""
	for held, ok := q.PopCompleted(); ok; held, ok = q.PopCompleted() {
		freed += held
	}
	rest, _ := q.PopAny()
	if freed != "ab" || rest != "c" || q.Free() != 127 {
		t.Errorf("freed %q, left %q, with %d slots free", freed, rest, q.Free())
	}
}
