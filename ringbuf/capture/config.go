package capture

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/uverbs"
)

// A Mode is a way to carry the stream.
type Mode uint8

// The modes. Their numbers are part of the handshake.
const (
	ModeWrite Mode = iota // RC Write with immediate into blocks, for which the sender gets credits
	ModeSend              // an RC Send for each packet
	ModeUD                // a UD Send for each packet
	ModeRaw               // UDP over IPv4, taken as whole frames by a raw packet queue pair
	ModeUDP               // UDP through a socket, with no RDMA
)

var modeNames = []string{"write", "send", "ud", "raw", "udp"}

// ParseMode reads a mode's name: write, send, ud, raw or udp.
func ParseMode(name string) (Mode, error) {
	i := slices.Index(modeNames, strings.ToLower(name))
	if i < 0 {
		return 0, fmt.Errorf("mode %q is none of %s", name, strings.Join(modeNames, ", "))
	}
	return Mode(i), nil
}

func (m Mode) String() string {
	if int(m) < len(modeNames) {
		return modeNames[m]
	}
	return fmt.Sprintf("mode %d", uint8(m))
}

func (m Mode) isUDP() bool { return m == ModeRaw || m == ModeUDP }

const (
	// FrameHeaderSize is the length of a frame's Ethernet, IPv4 and UDP headers.
	FrameHeaderSize = 42

	// DefaultPacketSize fits the MTU of any Ethernet in every mode.
	DefaultPacketSize = 1024

	// DefaultQKey is what datagrams carry in ModeUD, unless Peer says otherwise.
	DefaultQKey = 0x11111111

	minPacketSize = 32 // longer than the end mark
	maxStrip      = 1024
	maxDepth      = 1 << 14
	defaultDepth  = 1024
	defaultIdle   = 5 * time.Second
	scratchBytes  = 1 << 20
)

var maxPacketSize = map[Mode]int{ModeSend: 8 << 20, ModeUD: 4096, ModeRaw: 65507, ModeUDP: 65507}

// Sequence says where packets carry their number. The zero value means nowhere.
type Sequence struct {
	Offset       int    // from the start of the packet; for UDP, of its payload
	Width        int    // 1 to 8 bytes; numbers wrap
	LittleEndian bool   // the default is network order
	Step         uint64 // from one packet to the next; 1 by default

	// First is the number of the packet at UTC_START. A receiver ignores
	// earlier ones, and if it joins later it advances OBS_OFFSET to match,
	// unless it has to stamp UTC_START itself. By default a receiver counts
	// from the first packet to arrive, and a sender from 0.
	First *uint64
}

func (s Sequence) numbering() place.Numbering {
	return place.Numbering{Bits: 8 * s.Width, Step: cmp.Or(s.Step, 1), First: s.First}
}

// shift is the place of the number's i-th byte on the wire.
func (s Sequence) shift(i int) int {
	if s.LittleEndian {
		return 8 * i
	}
	return 8 * (s.Width - 1 - i)
}

func (s Sequence) check(packetSize int) error {
	switch {
	case s == Sequence{}:
	case s.Width < 1 || s.Width > 8:
		return invalid("a sequence number is 1 to 8 bytes wide, not %d", s.Width)
	case s.Offset < 0 || s.Offset > packetSize-s.Width:
		return invalid("a sequence number of %d bytes at offset %d lies outside a packet of %d", s.Width, s.Offset, packetSize)
	case s.Step >= 1<<(8*s.Width-1):
		return invalid("a step of %d is too large for sequence numbers of %d bytes", s.Step, s.Width)
	}
	return nil
}

// Peer describes a sender that makes no handshake. ModeUD needs none of it
// but QKey.
type Peer struct {
	Addr netip.Addr
	QPN  uint32
	PSN  uint32     // the first that it sends
	MTU  uverbs.MTU // by default, that of the local port
	QKey uint32     // DefaultQKey by default
}

// Config holds a receiver's settings. Only the Header is required.
type Config struct {
	Mode Mode

	// Header is published for each observation. If it has no UTC_START, each
	// gets the time at which it began.
	Header *dada.Header

	// PacketSize is the length of each message or UDP payload, in every mode
	// but ModeWrite. The default is DefaultPacketSize.
	PacketSize int

	// Strip is the number of leading bytes that are kept out of the ring. In
	// ModeRaw it counts from the start of the frame.
	Strip int

	// Frames makes ModeUDP lay packets out as ModeRaw does, each behind a
	// frame header that has all but the MAC addresses.
	Frames bool

	// Sequence lets gaps be filled with zeros, and stray packets be moved.
	Sequence Sequence

	// Drop discards and counts what arrives while the ring is full. Otherwise
	// the sender is held back, in the modes that can.
	Drop bool

	// Single makes Run return after one observation.
	Single bool

	// IdleTimeout ends an observation whose sender has been silent for so
	// long. Negative means never. The default is 5 s, except after a
	// handshake: such a sender is probed instead.
	IdleTimeout time.Duration

	// Depth is the number of receives to keep posted, up to 16384 and half the
	// ring. The default is 1024.
	Depth int

	// CPU, if not nil, is the processor that Run is pinned to.
	CPU *int

	// Device narrows the choice of the RDMA device. For a multicast group, its
	// Source is the address of the interface to join on.
	Device uverbs.Selector

	// Static replaces the handshake, in the RDMA modes that have one. Tell the
	// sender [Receiver.Endpoint].
	Static *Peer
}

// A ConfigError is a setting that can't work, whatever the network does.
type ConfigError struct{ Problem string }

func (e *ConfigError) Error() string { return e.Problem }

func invalid(format string, args ...any) error {
	return &ConfigError{fmt.Sprintf(format, args...)}
}

// checkPackets checks what senders and receivers must agree on.
func checkPackets(mode Mode, packetSize, strip, framing int, sequence Sequence) error {
	switch limit, known := maxPacketSize[mode]; {
	case mode == ModeWrite && (strip != 0 || sequence != Sequence{}):
		return invalid("write mode has no packets to strip or number")
	case mode == ModeWrite:
		return nil
	case !known:
		return invalid("there is no %v", mode)
	case mode == ModeUD && packetSize > limit:
		return errAboveMTU(packetSize, uverbs.MTU(limit))
	case packetSize < minPacketSize || packetSize > limit:
		return invalid("%v mode takes packets of %d to %d bytes, not %d", mode, minPacketSize, limit, packetSize)
	case strip < 0 || strip > maxStrip || strip >= framing+packetSize:
		return invalid("can't strip %d bytes: at most %d, and less than the packet", strip, maxStrip)
	}
	return sequence.check(packetSize)
}

func errAboveMTU(packetSize int, mtu uverbs.MTU) error {
	return fmt.Errorf("packets of %d bytes exceed the MTU of %d, and a datagram can't be split: use smaller packets, or send mode", packetSize, mtu)
}

// A layout says how a packet is scattered. What arrives is the routing header
// (ModeUD) or the frame header, and then the packet. Its first prefix bytes go
// elsewhere and the next stored bytes into the ring.
type layout struct {
	framing, prefix, stored int
	depth, scratchSlots     int
}

func (c *Config) layout(ring *ringbuf.Ring) (l layout, err error) {
	if c.Mode == ModeRaw || c.Frames {
		l.framing = FrameHeaderSize
	}
	if err := cmp.Or(checkPackets(c.Mode, c.PacketSize, c.Strip, l.framing, c.Sequence), c.check(ring)); err != nil || c.Mode == ModeWrite {
		return l, err
	}
	l.prefix, l.stored = c.Strip, l.framing+c.PacketSize-c.Strip
	if c.Mode == ModeUD {
		l.framing, l.prefix = grhSize, grhSize+c.Strip
	}
	if size := ring.BlockSize(); size%l.stored != 0 {
		below := size - size%l.stored
		fits := fmt.Sprintf("sizes that fit are %d and %d", below, below+l.stored)
		if below == 0 {
			fits = fmt.Sprintf("size that fits is %d", l.stored)
		}
		return l, fmt.Errorf("blocks of %d bytes are no multiple of the %d that each packet takes: the nearest block %s", size, l.stored, fits)
	}
	l.depth = min(cmp.Or(c.Depth, defaultDepth), ring.Blocks()*(ring.BlockSize()/l.stored)/2)
	if c.Mode == ModeUDP {
		l.depth = min(l.depth, batchSize)
	}
	l.scratchSlots = min(l.depth, max(scratchBytes/l.stored, 2))
	return l, nil
}

func (c *Config) check(ring *ringbuf.Ring) error {
	switch {
	case c.Header == nil:
		return invalid("a header is required")
	case c.Frames && (!c.Mode.isUDP() || c.Mode == ModeUDP && c.Strip > 0):
		return invalid("frame headers can be added only in udp mode, to packets that are not stripped")
	case c.Depth < 0 || c.Depth > maxDepth:
		return invalid("the depth is 1 to %d receives, not %d", maxDepth, c.Depth)
	case c.Static != nil && c.Mode.isUDP():
		return invalid("%v mode has no handshake to replace with a static set-up", c.Mode)
	case c.Static != nil && c.Mode != ModeUD && (!c.Static.Addr.IsValid() || c.Static.QPN == 0):
		return invalid("a static set-up in %v mode needs the sender's address and QP number", c.Mode)
	case c.Static != nil && max(c.Static.QPN, c.Static.PSN) >= 1<<24:
		return invalid("QP numbers and PSNs have 24 bits")
	case ring.Blocks() < 2:
		return fmt.Errorf("ring %v has one block, and capture needs at least two", ring.Key())
	case c.Mode == ModeWrite && ring.BlockSize() >= lastFlag:
		return fmt.Errorf("write mode takes blocks below 2 GiB, and ring %v has blocks of %d bytes", ring.Key(), ring.BlockSize())
	}
	return c.Header.Check(ring)
}
