package mem

import (
	"errors"
	"sync"
	"sync/atomic"
)

var (
	// Checksums makes new servers ask for checksums.
	Checksums atomic.Bool
	// Slips is how many Reads are still to succeed with a packet out of place,
	// as they can on Soft-RoCE.
	Slips atomic.Int32
	// Starved makes data pools refuse each block with this chance, in percent.
	Starved atomic.Int32
	// Weightless makes Writes copy nothing, so that they cost the processor as
	// little as a card's do.
	Weightless atomic.Bool

	holding    atomic.Bool
	serverEnds sync.Map // those that are open
)

func eachLocked(visit func(*conn)) {
	serverEnds.Range(func(key, _ any) bool {
		c, _ := key.(*conn)
		c.mu.Lock()
		defer c.mu.Unlock()
		visit(c)
		return true
	})
}

// Cut breaks every connection, and returns how many there were.
func Cut() (n int) {
	eachLocked(func(c *conn) {
		c.cutLocked(errors.New("the link was cut"))
		n++
	})
	return n
}

// Hold stops each link at its next Read or Write, until resume is called.
func Hold() (held func() int, resume func()) {
	holding.Store(true)
	held = func() (n int) {
		eachLocked(func(c *conn) { n += len(c.stuck) })
		return n
	}
	resume = func() {
		holding.Store(false)
		eachLocked(func(c *conn) {
			stuck := c.stuck
			c.stuck = nil
			for _, runLocked := range stuck {
				runLocked()
			}
		})
	}
	return held, resume
}
