package budget

import "testing"

type claimant struct{ woken bool }

func (c *claimant) Wake() { c.woken = true }

func TestSmallMessagesDoNotOvertakeALargeOne(t *testing.T) {
	b := New[*claimant](100)
	first, large, small := new(claimant), new(claimant), new(claimant)
	if !b.Reserve(first, 60) || b.Reserve(large, 100) || b.Reserve(small, 1) {
		t.Fatal("reservations are not in order of arrival")
	}
	if b.Release(60); !large.woken || small.woken || b.Reserve(small, 1) || !b.Reserve(large, 100) {
		t.Fatal("the large message lost its turn")
	}
	if b.Release(100); !small.woken || !b.Reserve(small, 1) || b.free != 99 {
		t.Fatal("the small message never got its turn")
	}
}

func TestWithdrawingLetsTheNextGo(t *testing.T) {
	b := New[*claimant](10)
	large, small := new(claimant), new(claimant)
	b.Reserve(large, 11)
	b.Reserve(small, 1)
	if b.Withdraw(large); !small.woken || !b.Reserve(small, 1) {
		t.Fatal("the line is stuck behind one that has left")
	}
}
