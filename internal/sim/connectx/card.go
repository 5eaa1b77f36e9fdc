package connectx

import (
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

var be = binary.BigEndian

// What the card is to the PCI bus.
const (
	Vendor    = 0x15b3
	Device    = 0x1017
	Subsystem = 0x0007
	Class     = 0x020000
)

// A Bus joins a card to its guest.
type Bus interface {
	// DMA returns the guest's memory at a physical address, or nil if it has none there.
	DMA(address, size uint64) []byte
	Interrupt(vector int)
}

// Config describes a card.
type Config struct {
	Bus Bus
	MAC frame.MAC
	// Cable takes the frames that leave the card. It must not block.
	Cable func(frame []byte)
	// WriteCombining lets the kernel's test for it succeed, so that programs use BlueFlame.
	WriteCombining bool
	// Log gets the reason for each error that the card reports.
	Log io.Writer
}

// A Card is one emulated card with one port.
type Card struct {
	Config
	objects

	rack     *Rack
	started  time.Time
	switches Switches
	segment  [initSegmentSize]byte
}

// objects is what the driver has made, and a reset destroys.
type objects struct {
	pds, xrcds, uars, counterSets, transportDomains, tises table[struct{}]

	eqs      table[*eq]
	cqs      table[*cq]
	mkeys    table[*mkey]
	srqs     table[*srq]
	queues   table[queue] // queue pairs, and Ethernet's queues, share their numbers
	tirs     table[*tir]
	rqts     table[*rqt]
	steering steering

	gsi       *qp // QP 1, the connection manager's
	gids      map[uint32]gidEntry
	groups    map[frame.GID][]*qp
	blueFlame map[uint64]*sendQueue // by register: who rang it last
	counters  map[ifc.Field]uint32
	mtu       int // of a frame with its FCS
}

// AddCard puts a card in the rack.
func (r *Rack) AddCard(cfg Config) *Card {
	c := &Card{Config: cfg, rack: r, started: time.Now()}
	r.do(func() {
		c.reset()
		r.cards = append(r.cards, c)
	})
	return c
}

// Reset is a reset of the PCI function.
func (c *Card) Reset() { c.rack.do(c.reset) }

func (c *Card) reset() {
	for _, q := range c.queues.items {
		q.stop()
	}
	c.objects = objects{
		pds:              newTable[struct{}]("PD", 1, 1<<24),
		xrcds:            newTable[struct{}]("XRC domain", 1, 1<<24),
		uars:             newTable[struct{}]("UAR", firstUAR, uarCount),
		counterSets:      newTable[struct{}]("counter set", 1, 1<<8),
		transportDomains: newTable[struct{}]("transport domain", 1, 1<<16),
		tises:            newTable[struct{}]("TIS", 1, 1<<23),
		eqs:              newTable[*eq]("EQ", 4, 1<<8),
		cqs:              newTable[*cq]("CQ", 0x20, 1<<24),
		mkeys:            newTable[*mkey]("memory key", 0x10, 1<<24),
		srqs:             newTable[*srq]("SRQ", 1, 1<<23),
		// Each card counts from its own start, so that a test that mixes up the
		// two ends' numbers fails.
		queues:    newTable[queue]("queue", 0x100+uint32(c.MAC[5]%16)<<12, 1<<logMaxQP),
		tirs:      newTable[*tir]("TIR", 1, 1<<16),
		rqts:      newTable[*rqt]("RQ table", 1, 1<<16),
		steering:  steering{tables: newTable[*flowTable]("flow table", 1, 1<<16)},
		gids:      map[uint32]gidEntry{},
		groups:    map[frame.GID][]*qp{},
		blueFlame: map[uint64]*sendQueue{},
		counters:  map[ifc.Field]uint32{},
		mtu:       defaultMTU,
	}
}

func (c *Card) logf(format string, args ...any) {
	if c.Log != nil {
		fmt.Fprintf(c.Log, "card %d: %s\n", c.MAC[5]-1, fmt.Sprintf(format, args...))
	}
}

// The initialization segment, at the start of the BAR.
const (
	initSegmentSize = 0x1020
	clockKHz        = 156250
	logCommandSlots = 5
	logSlotSize     = 6
)

func (c *Card) clock() uint64 { return uint64(time.Since(c.started).Microseconds()) * clockKHz / 1000 }

// ReadBAR is a load from the card's registers.
func (c *Card) ReadBAR(offset uint64, into []byte) {
	c.rack.do(func() {
		c.refreshSegment()
		copy(into, c.segment[min(offset, initSegmentSize):])
	})
}

func (c *Card) refreshSegment() {
	s := c.segment[:]
	ifc.InitialSegFWRevMajor.Set(s, 16)
	ifc.InitialSegFWRevMinor.Set(s, 35)
	ifc.InitialSegFWRevSubminor.Set(s, 4030)
	ifc.InitialSegCmdInterfaceRev.Set(s, 5)
	ifc.InitialSegLogCmdqSize.Set(s, logCommandSlots)
	ifc.InitialSegLogCmdqStride.Set(s, logSlotSize)
	now := c.clock()
	ifc.InitSegInternalTimerH.Set(s, now>>32)
	ifc.InitSegInternalTimerL.Set(s, now)
	ifc.InitialSegHealthCounter.Set(s, now/clockKHz)

	// The driver polls these. It takes a version of all ones for a card that
	// has fallen off the bus.
	var state, version uint64
	if c.switches.Failed {
		const disabled = 1
		state, version = disabled, 1<<32-1
	}
	ifc.InitialSegNICInterface.Set(s, state)
	ifc.InitialSegHealthBuffer.Then(ifc.HealthBufferFWVersion).Set(s, version)
}

// WriteBAR is a store to the card's registers.
func (c *Card) WriteBAR(offset uint64, data []byte) {
	c.rack.do(func() {
		switch {
		case c.switches.Failed:
		case offset < initSegmentSize:
			copy(c.segment[offset:], data)
			c.runCommands()
		default:
			c.writeUAR(offset, data)
		}
	})
}
