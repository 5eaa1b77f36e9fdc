package capture

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// FrameHeaderSize is the length of a frame's Ethernet, IPv4 and UDP headers.
	FrameHeaderSize = 42

	// DefaultPacketSize fits the MTU of any Ethernet in every mode.
	DefaultPacketSize = 1024

	// DefaultQKey is what datagrams carry in ModeUD, unless Peer says otherwise.
	DefaultQKey = 0x11111111

	minPacketSize   = 32 // longer than the end mark
	maxStrip        = 1024
	defaultIdle     = 5 * time.Second
	maxAddresses    = 256
	maxServiceLevel = 15
	jumboPacketSize = 9000

	defaultSocketBuffer = 64 << 20
	maxSocketBuffer     = 1<<30 - 1
)

var maxPacketSize = map[Mode]int{ModeSend: 8 << 20, ModeUD: 4096, ModeRaw: 65507, ModeUDP: 65507}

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
	// gets the time at which it began. If it has one, later observations get
	// their true OBS_OFFSET, and where that can't be known Run fails.
	Header *dada.Header

	// PacketSize is the length of each message or UDP payload, in every mode
	// but ModeWrite. The default is DefaultPacketSize. Where a Format lets
	// lengths vary it is the longest in ModeRaw, and 9000 by default.
	PacketSize int

	// Strip is the number of leading bytes that are kept out of the ring. In
	// ModeRaw it counts from the start of the frame, unless there is a Format.
	Strip int

	// Frames makes ModeUDP lay packets out as ModeRaw does, each behind a
	// frame header that has all but the MAC addresses.
	Frames bool

	// Sequence says where packets carry their number, and Sources where they
	// name their source. Format does the same for any other layout.
	Sequence Sequence
	Sources  Sources
	Format   *Format

	// ArrivalOrder stores packets that have no number as they come, so that a
	// lost one shifts all later data. Without it, the modes that lose packets
	// unseen need a Sequence or a Format.
	ArrivalOrder bool

	// MoreAddresses are further ports or multicast groups to take packets from,
	// in the UDP modes.
	MoreAddresses []string

	// OnGap, if set, is called by Run for each run of filler in a block, with
	// the observation's UTC_START. The gap's Offset counts as OBS_OFFSET does.
	// Gaps are marked in the ring in any case: see [ringbuf.Reader.Gaps].
	OnGap func(utcStart string, gap ringbuf.Gap)

	// Drop discards and counts what arrives while the ring is full, and leaves
	// a gap. Otherwise the sender is held back, in the modes that can.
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

	// SocketBuffer is the size asked for in ModeUDP, 64 MiB by default. Without
	// CAP_NET_ADMIN, net.core.rmem_max caps it.
	SocketBuffer int

	// TOS is the type-of-service byte of the acknowledgements and credits sent.
	// After a handshake, 0 means the sender's. ServiceLevel is InfiniBand's.
	TOS, ServiceLevel uint8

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

// numbered reports whether packets say where they belong.
func (c *Config) numbered() bool { return c.Format != nil || c.Sequence.Width > 0 }

// unpaced reports whether packets can be lost, with nothing to hold the sender
// back or count them.
func (c *Config) unpaced() bool { return c.Mode.isUDP() || c.Mode == ModeUD && c.Static != nil }

func (c *Config) setDefaults() {
	if c.Format != nil && c.Format.PlaceSize > 0 {
		c.PacketSize = cmp.Or(c.PacketSize, jumboPacketSize)
	}
	c.PacketSize = cmp.Or(c.PacketSize, DefaultPacketSize)
	c.SocketBuffer = cmp.Or(c.SocketBuffer, defaultSocketBuffer)
	if c.IdleTimeout == 0 && (c.Static != nil || c.Mode.isUDP()) {
		c.IdleTimeout = defaultIdle
	}
}

// format returns the Format that the settings come to, with its defaults.
func (c *Config) format() *Format {
	f := c.Sequence.format(c.Sources)
	if c.Format != nil {
		f = *c.Format
	}
	f.Places, f.Step = cmp.Or(f.Places, 1), cmp.Or(f.Step, 1)
	return &f
}

func (c *Config) check(ring *ringbuf.Ring) error {
	if err := cmp.Or(checkPackets(c.Mode, c.PacketSize, c.Strip, c.framing(), c.Sequence), c.checkTime(), checkServiceLevel(c.ServiceLevel)); err != nil {
		return err
	}
	switch {
	case c.Header == nil:
		return invalid("a header is required")
	case c.Frames && (!c.Mode.isUDP() || c.Mode == ModeUDP && c.Strip > 0):
		return invalid("frame headers can be added only in udp mode, to packets that are not stripped")
	case c.Depth < 0 || c.Depth > maxDepth:
		return invalid("the depth is 1 to %d receives, not %d", maxDepth, c.Depth)
	case c.SocketBuffer < 0 || c.SocketBuffer > maxSocketBuffer:
		return invalid("a socket's buffer has up to %d bytes, not %d", maxSocketBuffer, c.SocketBuffer)
	case len(c.MoreAddresses) >= maxAddresses:
		return invalid("a receiver has up to %d addresses, not %d", maxAddresses, 1+len(c.MoreAddresses))
	case len(c.MoreAddresses) > 0 && (!c.Mode.isUDP() || !c.numbered()):
		return invalid("several addresses need udp or raw mode, and sequence numbers or a format")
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
	return cmp.Or(c.Header.Validate(), c.Header.Check(ring))
}

// checkTime checks the settings that say where packets belong.
func (c *Config) checkTime() error {
	switch {
	case c.Format != nil && (c.Sequence != Sequence{} || c.Frames):
		return invalid("a format takes the place of sequence numbers, and stores no frame headers")
	case c.Format != nil && c.Format.PlaceSize > 0 && c.Strip != 0:
		return invalid("this format stores only payloads, so there is nothing to strip")
	case c.ArrivalOrder && c.numbered():
		return invalid("packets are stored either in the order of arrival, or by their numbers")
	case c.unpaced() && !c.numbered() && !c.ArrivalOrder:
		return invalid("in %v mode a lost packet would shift all later data: say where packets carry their number (--seq-width or --format), "+
			"or that their order of arrival will do (--arrival-order)", c.Mode)
	case c.Format != nil:
		if err := c.Format.check(c.Mode); err != nil {
			return err
		}
	}
	return c.Sources.check(c.PacketSize, c.Sequence)
}

func checkServiceLevel(level uint8) error {
	if level > maxServiceLevel {
		return invalid("the service level is 0 to %d, not %d", maxServiceLevel, level)
	}
	return nil
}
