package spin

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"
)

func trueOnPoll(n int, polls *int) func() bool {
	*polls = 0
	return func() bool { *polls++; return *polls == n }
}

func TestUntilStopsAtTheFirstTrue(t *testing.T) {
	for _, n := range []int{1, 2, pollsPerRound + 1, 10 * pollsPerRound} {
		var polls int
		if !Until(time.Minute, trueOnPoll(n, &polls)) || polls != n {
			t.Errorf("true on poll %d: polled %d times", n, polls)
		}
	}
}

func TestUntilSpendsItsBudget(t *testing.T) {
	start := time.Now()
	if Until(time.Millisecond, func() bool { return false }) {
		t.Fatal("a false condition was reported true")
	}
	if spent := time.Since(start); spent < time.Millisecond {
		t.Errorf("gave up after %v", spent)
	}
}

func TestNoBudgetPollsOnce(t *testing.T) {
	var polls int
	if Until(0, trueOnPoll(2, &polls)) || polls != 1 {
		t.Errorf("Until polled %d times", polls)
	}
	if w := (Waiter{Budget: -1}); w.Until(trueOnPoll(2, &polls)) || polls != 1 {
		t.Errorf("Waiter polled %d times", polls)
	}
}

func TestUntilLetsOtherGoroutinesRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var ran atomic.Bool
	go ran.Store(true)
	if !Until(time.Minute, ran.Load) {
		t.Fatal("the other goroutine never ran")
	}
}

func TestHoldNeverKeepsTheLastProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	w := Waiter{Budget: time.Minute, Hold: time.Minute}
	var ran atomic.Bool
	go ran.Store(true)
	// Preemption would come only after 10 ms, and so after millions of polls.
	polls := 0
	w.Until(func() bool { polls++; return ran.Load() })
	if polls > 100_000 {
		t.Errorf("the other goroutine ran only after %d polls", polls)
	}
}

func TestYieldsLetsOthersRunBetweenTwoPolls(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	w := Waiter{Budget: time.Minute, Yields: true}
	var ran atomic.Bool
	go ran.Store(true)
	polls := 0
	w.Until(func() bool { polls++; return ran.Load() })
	if polls >= pollsPerRound {
		t.Errorf("the other goroutine ran only after %d polls", polls)
	}
}

func TestWaiterBacksOffAndRecovers(t *testing.T) {
	w := Waiter{Budget: time.Microsecond}
	var polls, spins int
	const waits = 5000
	for range waits {
		w.Until(trueOnPoll(-1, &polls))
		if polls > 1 {
			spins++
		}
	}
	if spins < waits>>maxBackoff || spins > waits/100 {
		t.Errorf("spun in %d of %d hopeless waits", spins, waits)
	}
	for range 1<<maxBackoff + 1 {
		w.Until(trueOnPoll(2, &polls))
	}
	for range 10 {
		if !w.Until(trueOnPoll(2, &polls)) {
			t.Fatal("still skipping although spinning pays")
		}
	}
}

func TestNoAllocation(t *testing.T) {
	var w Waiter
	if n := testing.AllocsPerRun(100, func() {
		polls := 0
		w.Until(func() bool { polls++; return polls > 200 })
	}); n != 0 {
		t.Errorf("%v allocations per wait", n)
	}
}
