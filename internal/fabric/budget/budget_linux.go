// Package budget shares the process's locked memory among all that use it:
// RPC clients and servers, streams and transfer engines.
//
// Memory is either essential or spare. Essential memory is what a connection
// needs in order to exist. Spare memory only makes it faster, so it is refused
// early and given back on request.
//
// The kernel does the counting, so the provider's rings and the program's own
// registrations are included.
package budget

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// After a shortage nobody gets spare memory for this long, or it would be
	// taken again before the essential request is repeated.
	shortageTime = time.Second

	// Memory that a device is using comes back a moment after it is asked for.
	reclaimRounds = 5
	reclaimPause  = 20 * time.Millisecond
)

// ErrNoSpare is the refusal of [Spare].
var ErrNoSpare = errors.New("the process has no locked memory to spare")

var process struct {
	sync.Mutex
	holders  map[*func()]struct{}
	shortage time.Time // when essential memory was last refused
}

// Essential calls lock, which registers memory or creates a queue. If that
// fails for want of locked memory, the holders of spare memory are asked for
// it, and lock is called again. The caller must hold no lock that they take.
func Essential(lock func() error) error {
	err := lock()
	for round := 0; round < reclaimRounds && isShortage(err); round++ {
		holders := noteShortage()
		if len(holders) == 0 {
			break
		}
		if round > 0 {
			time.Sleep(reclaimPause)
		}
		for _, release := range holders {
			(*release)()
		}
		err = lock()
	}
	return err
}

func isShortage(err error) bool {
	_, short := errors.AsType[*uverbs.MemlockError](err)
	return short
}

func noteShortage() (holders []*func()) {
	process.Lock()
	defer process.Unlock()
	process.shortage = time.Now()
	return slices.Collect(maps.Keys(process.holders))
}

// Spare calls lock, which registers size bytes, if a quarter of the limit is
// still free after that. Otherwise it returns [ErrNoSpare].
func Spare(size int, lock func() error) error {
	limit := memlock.Limit()
	if limit == memlock.Unlimited {
		return lock()
	}
	process.Lock()
	defer process.Unlock()
	if time.Since(process.shortage) < shortageTime || memlock.Used()+size > limit-limit/4 {
		return ErrNoSpare
	}
	return lock()
}

// OnShortage has release called whenever essential memory is short, until stop
// is called. It should free the spare memory that is idle, and must not wait
// for a peer. One call may still come after stop.
func OnShortage(release func()) (stop func()) {
	process.Lock()
	defer process.Unlock()
	if process.holders == nil {
		process.holders = map[*func()]struct{}{}
	}
	process.holders[&release] = struct{}{}
	return func() {
		process.Lock()
		defer process.Unlock()
		delete(process.holders, &release)
	}
}
