package inline

import (
	"testing"
	"time"
)

func runsUntilQuick(r *Record) int {
	runs := 0
	for !r.Quick() {
		r.Observe(time.Microsecond)
		runs++
	}
	return runs
}

func TestAHandlerEarnsAndLosesItsPlace(t *testing.T) {
	var r Record
	if runs := runsUntilQuick(&r); runs != 8 {
		t.Errorf("a new handler needed %d runs, want 8", runs)
	}
	for range 100 {
		r.Observe(time.Microsecond)
	}
	r.Observe(100 * time.Microsecond)
	if !r.Quick() {
		t.Error("one interrupted run cost a quick handler its place")
	}
	r.Observe(2 * time.Millisecond)
	if runs := runsUntilQuick(&r); runs != 8 {
		t.Errorf("after a slow run it needed %d, want 8", runs)
	}
	r.Blocked()
	r.Observe(2 * time.Millisecond)
	if runs := runsUntilQuick(&r); runs != 4096 {
		t.Errorf("after blocking it needed %d, want 4096", runs)
	}
}
