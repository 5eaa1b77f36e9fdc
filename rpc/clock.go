package rpc

import (
	"time"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

var epoch = time.Now()

// An instant is a reading of the monotonic clock, which is cheaper to take and
// to compare than a time.Time.
type instant int64

func now() instant { return instant(time.Since(epoch)) }

func (i instant) add(d time.Duration) instant { return i + instant(min(d, wire.MaxTimeout)) }

func (i instant) sub(j instant) time.Duration { return time.Duration(i - j) }

// time also follows the wall clock as it is now, should that have been set.
func (i instant) time() time.Time {
	at := time.Now()
	return at.Add(time.Duration(i) - at.Sub(epoch))
}
