// Package mlx5test is a stand-in for an mlx5 card and its kernel driver. Only
// tests import it.
//
// The kernel's half makes the checks that mlx5_ib makes. The card's half takes
// WQEs when their doorbell rings, moves the bytes and writes CQEs, and holds the
// rules that Soft-RoCE lets pass. It shows nothing of real ordering, DMA or
// speed. It has one port, whose cable loops back, and no connection manager.
package mlx5test

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// Config describes a card. The zero value is a ConnectX-5 on RoCE under Linux 6.12.
type Config struct {
	// Addr is the port's IPv4 address. The default is 192.0.2.101.
	Addr netip.Addr
	// Linux61 makes the checks of Linux 6.1.
	Linux61    bool
	InfiniBand bool
	// StaticUARs has the kernel choose each queue pair's register.
	StaticUARs       bool
	NoWriteCombining bool
	// InlineHeaders wants the start of each raw frame inside its WQE.
	InlineHeaders bool
	CQEVersion0   bool
	// FirstUAR is the lowest page id.
	FirstUAR uint32
	// Asleep makes the card ignore its doorbells, for a test that writes the
	// CQEs with CompleteAhead.
	Asleep bool
	// Stepped makes the card work only within [Card.Step].
	Stepped bool
	// Intercept sees each command first. It may change it, or fail it.
	Intercept func(*ioctl.Command) error
}

// The card's limits are those of a ConnectX-5.
const (
	maxRing      = 1 << 15
	maxCQSlots   = 1 << 22
	maxSendWQE   = 1024
	maxRecvWQE   = 512
	maxMessage   = 1 << 30
	maxReads     = 16
	pkeys        = 128
	registerSize = 512
	mtu          = 1024
	lid          = 0x71
	mask24       = 1<<24 - 1
)

// Card is an attached stand-in.
type Card struct {
	// Name is the device's, for uverbs.Open.
	Name string
	Addr netip.Addr
	MAC  net.HardwareAddr

	config Config
	tb     testing.TB

	mu       sync.Mutex // held by each command, and by each of the card's steps
	contexts map[*context]struct{}
	qps      map[uint32]*qp     // by QPN
	regions  map[uint32]*region // by key
	windows  map[uint32]*window // by index
	flows    []*flow            // the first that matches wins
	numbers  uint32             // the last QPN, CQN or key given out
	nextUAR  uint32
	removed  bool
	stats    Stats
}

// Stats counts what became of raw frames.
type Stats struct {
	Delivered int
	Unmatched int // no flow rule wanted them
	NoReceive int // their queue pair had no receive posted, or wasn't ready
}

var attached atomic.Int32

// Attach adds a card to the devices that uverbs finds, until the test ends. The
// test fails if the provider breaks a rule of the card, or leaves it open.
func Attach(tb testing.TB, config Config) *Card {
	c := &Card{
		Name: fmt.Sprintf("mlx5_standin%d", attached.Add(1)-1), MAC: net.HardwareAddr{2, 0xaa, 0xbb, 0xcc, 0xdd, 1},
		Addr: cmp.Or(config.Addr, netip.AddrFrom4([4]byte{192, 0, 2, 101})), config: config, tb: tb,
		contexts: map[*context]struct{}{}, qps: map[uint32]*qp{}, regions: map[uint32]*region{}, windows: map[uint32]*window{},
		numbers: 0x0a0b00, nextUAR: config.FirstUAR,
	}
	detach := ioctl.Attach(ioctl.StandIn{Name: c.Name, Driver: abi.DriverMLX5, Open: c.open})
	var stop atomic.Bool
	var running sync.WaitGroup
	if !config.Asleep && !config.Stepped {
		running.Go(func() { c.run(&stop) })
	}
	tb.Cleanup(func() {
		detach()
		stop.Store(true)
		running.Wait()
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.contexts) > 0 {
			c.fault("%d contexts were left open", len(c.contexts))
		}
	})
	return c
}

// fault reports something that would hang a real card, or corrupt memory.
func (c *Card) fault(format string, args ...any) {
	c.tb.Errorf("%s: %s", c.Name, fmt.Sprintf(format, args...))
}

func (c *Card) newNumber() uint32 {
	c.numbers++
	return c.numbers
}

func (c *Card) gid() [16]byte {
	if c.config.InfiniBand {
		return [16]byte{0: 0xfe, 1: 0x80, 8: 2, 15: 1}
	}
	return c.Addr.As16()
}

// run watches the doorbells, since a store to ordinary memory wakes nobody. It
// looks less often the longer nothing happens.
func (c *Card) run(stop *atomic.Bool) {
	for lastWork := time.Now(); !stop.Load(); {
		c.mu.Lock()
		worked := c.step()
		c.mu.Unlock()
		if worked {
			lastWork = time.Now()
		}
		if idle := time.Since(lastWork); idle < 100*time.Microsecond {
			runtime.Gosched()
		} else {
			time.Sleep(min(idle/8, 2*time.Millisecond))
		}
	}
}

// Step is the turn of a card that is Stepped. It returns how long that took, which
// a benchmark leaves out of its own time.
func (c *Card) Step() time.Duration {
	start := time.Since(epoch)
	c.mu.Lock()
	c.step()
	c.mu.Unlock()
	return time.Since(epoch) - start
}

// epoch spares Step the wall clock, which time.Now would read too.
var epoch = time.Now()

// step does all that the card can do now, and reports whether there was any.
func (c *Card) step() (worked bool) {
	if c.config.Asleep {
		return false
	}
	for context := range c.contexts {
		worked = context.answerDoorbells() || worked
	}
	for _, q := range c.qps {
		worked = q.runSends() || worked
		worked = q.flushReceives() || worked
	}
	return worked
}

// Stats returns the counts so far.
func (c *Card) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// Remove unplugs the card. As mlx5_ib does, it destroys every object, ends the
// event files and fails later commands with EIO.
func (c *Card) Remove() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.removed = true
	for context := range c.contexts {
		context.dropObjects()
	}
}

// Fail reports a fatal error, after which the card does nothing. As until
// mlx5_core has reset it, the device stays.
func (c *Card) Fail() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.config.Asleep = true
	for context := range c.contexts {
		context.raise(eventDeviceFatal, 0)
	}
}

// CompleteAhead writes CQEs for the queue pair's next count sends, before they
// are posted. Each must be a signalled OpSend that takes one block.
func (c *Card) CompleteAhead(qpn uint32, count int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := c.qps[qpn]
	for range count {
		q.sendCQ.push(q.entry(mlx5abi.CQEReq, q.sendNext, mlx5abi.OpSend), false)
		q.sendNext++
	}
}
