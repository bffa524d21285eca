package flow

import "time"

// Limits of one connection's turn. The clock is read at the third message, at the ninth,
// and then every checkStride, so a lone message never pays for it.
const (
	timePerTurn     = 500 * time.Microsecond
	messagesPerTurn = 4096
	firstCheck      = 2
	secondCheck     = 8
	checkStride     = 16
)

// Turn is the budget of the callbacks that one connection runs before others may.
type Turn struct {
	// left counts the messages up to the next check, before which allowed were delivered.
	left, allowed int
	deadline      time.Duration
}

// Begin renews the budget.
func (t *Turn) Begin() { t.left, t.allowed = firstCheck, firstCheck }

// Spend reports whether one more message may be delivered without a call of Extend.
func (t *Turn) Spend() bool {
	if t.left == 0 {
		return false
	}
	t.left--
	return true
}

// Delivered counts the messages of this turn.
func (t *Turn) Delivered() int { return t.allowed - t.left }

// Extend follows a Spend that has failed, and reports whether the turn goes on.
func (t *Turn) Extend(now time.Duration) bool {
	switch {
	case t.allowed == firstCheck:
		t.deadline, t.left = now+timePerTurn, secondCheck-firstCheck
	case now > t.deadline || t.allowed >= messagesPerTurn:
		return false
	default:
		t.left = checkStride - t.allowed%checkStride
	}
	t.allowed += t.left
	return true
}
