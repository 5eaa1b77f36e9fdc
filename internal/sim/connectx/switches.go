package connectx

import (
	"bytes"
	"encoding/binary"
)

// SwitchesOffset is where a card has its Switches in PCI configuration space.
// A program in the guest sets them by writing to the card's config file in sysfs.
const SwitchesOffset = 0xf0

// Switches are the faults that a test can ask of a card. No real card has them.
type Switches struct {
	// CableMTU, unless zero, makes the cable lose larger packets both ways.
	CableMTU uint16
	// Unplugged takes the link down.
	Unplugged bool
	// UseCable sends every frame down the cable. Otherwise those for another
	// card of the rack go straight there, which is many times faster.
	UseCable bool
	// Failed is a fatal error: the card forgets everything, and does nothing.
	Failed bool
}

// Bytes returns the switches as configuration space has them.
func (s Switches) Bytes() []byte {
	var b bytes.Buffer
	_ = binary.Write(&b, binary.LittleEndian, s) // It fails only on a type without a fixed size.
	return b.Bytes()
}

// ParseSwitches is the reverse of Bytes.
func ParseSwitches(config [16]byte) (s Switches) {
	_, _ = binary.Decode(config[:], binary.LittleEndian, &s) // They fit.
	return s
}

// Configure sets the switches.
func (c *Card) Configure(config [16]byte) {
	c.rack.do(func() {
		was := c.switches
		c.switches = ParseSwitches(config)
		if c.switches.Failed && !was.Failed {
			c.reset()
		}
		if c.switches.Unplugged != was.Unplugged {
			c.announceLink()
		}
	})
}
