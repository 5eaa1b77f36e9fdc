package capture

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/ringbuf"
)

const (
	maxDepth     = 1 << 14
	defaultDepth = 1024
	scratchBytes = 1 << 20
)

// A layout says how a packet is scattered. What arrives is the routing header
// (ModeUD) or the frame header, and then the packet. Its first prefix bytes go
// elsewhere, and the next stored bytes into the ring. Under a Format with a
// PlaceSize they go to scratch memory instead, to be copied from there.
type layout struct {
	framing, prefix, stored int
	placeSize               int
	depth, scratchSlots     int
}

func (c *Config) layout(ring *ringbuf.Ring, format *Format) (layout, error) {
	var l layout
	if c.Mode == ModeWrite {
		return l, nil
	}
	l.framing, l.prefix = c.framing(), c.Strip
	switch {
	case c.Mode == ModeUD:
		l.framing, l.prefix = grhSize, grhSize+c.Strip
	case c.Mode == ModeRaw && c.Format != nil:
		l.framing, l.prefix = FrameHeaderSize, FrameHeaderSize+c.Strip
	}
	l.stored = l.framing + c.PacketSize - l.prefix
	l.placeSize = cmp.Or(format.PlaceSize, l.stored)
	if size := ring.BlockSize(); size%l.placeSize != 0 {
		below := size - size%l.placeSize
		fits := fmt.Sprintf("sizes that fit are %d and %d", below, below+l.placeSize)
		if below == 0 {
			fits = fmt.Sprintf("size that fits is %d", l.placeSize)
		}
		unit := "packet"
		if format.PlaceSize > 0 {
			unit = "place (in SPEAD, heap)"
		}
		return l, fmt.Errorf("blocks of %d bytes are no multiple of the %d that each %s takes: the nearest block %s", size, l.placeSize, unit, fits)
	}
	perBlock := ring.BlockSize() / l.placeSize
	if open := (ring.Blocks() - 1) * perBlock; format.Places > open {
		return l, fmt.Errorf("a step of %d places of %d bytes doesn't fit in all but one of the ring's blocks: make the ring larger", format.Places, l.placeSize)
	}
	l.depth = cmp.Or(c.Depth, defaultDepth)
	l.scratchSlots = l.depth
	if format.PlaceSize == 0 {
		l.depth = min(l.depth, ring.Blocks()*perBlock/2)
		l.scratchSlots = min(l.depth, max(scratchBytes/l.stored, 2))
	}
	return l, nil
}

// framing returns the length of the frame header that Strip counts from.
func (c *Config) framing() int {
	if c.Format == nil && (c.Mode == ModeRaw || c.Frames) {
		return FrameHeaderSize
	}
	return 0
}
