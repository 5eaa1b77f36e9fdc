package capture

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// SendConfig holds a sender's settings. The zero value sends in ModeWrite.
type SendConfig struct {
	Mode Mode

	// PacketSize is the length of each message or UDP payload. By default the
	// handshake takes the receiver's, and the UDP modes DefaultPacketSize.
	PacketSize int

	// HeaderSize is the number of bytes in each packet before its data, for a
	// receiver to strip. They are zeros, but for the sequence number.
	HeaderSize int

	// Sequence numbers the packets. Beyond HeaderSize, Send fails rather than
	// put a number in the place of data other than zeros, unless Overwrite is set.
	Sequence  Sequence
	Overwrite bool

	// Sources makes each packet the next source's, in turn.
	Sources Sources

	// Encoder, if set, makes the packets in place of the four settings above.
	Encoder Encoder

	// TOS is the type-of-service byte of all that is sent, and ServiceLevel
	// its service level on InfiniBand.
	TOS, ServiceLevel uint8

	// Rate limits the bytes sent each second.
	Rate float64

	// Source is the local address to send from.
	Source netip.Addr

	// Device narrows the choice of the RDMA device.
	Device uverbs.Selector

	// Progress, if set, is called with the bytes of data sent so far.
	Progress func(sent int64)
}

// SendStats counts what [Send] did. In ModeWrite, a block counts as a packet.
type SendStats struct {
	Bytes   int64         `json:"bytes"` // of data
	Packets int64         `json:"packets"`
	Elapsed time.Duration `json:"elapsed_ns"` // without the handshake
}

// Send sends all of data to the receiver at "host:port", as one observation.
// In ModeWrite it may end anywhere; in the others, the last packet is padded
// with zeros. ModeRaw sends as ModeUDP does.
//
// In the RC modes, success means that all data is in the receiver's memory.
func Send(ctx context.Context, address string, data io.Reader, cfg SendConfig) (stats SendStats, err error) {
	if cfg.Mode.isUDP() {
		cfg.PacketSize = cmp.Or(cfg.PacketSize, DefaultPacketSize)
	}
	if err := checkPackets(cfg.Mode, cmp.Or(cfg.PacketSize, maxPacketSize[cfg.Mode]), cfg.HeaderSize, 0, cfg.Sequence); err != nil {
		return stats, err
	}
	if err := cmp.Or(cfg.Sources.check(cmp.Or(cfg.PacketSize, maxPacketSize[cfg.Mode]), cfg.Sequence), checkServiceLevel(cfg.ServiceLevel)); err != nil {
		return stats, err
	}
	if cfg.Encoder != nil && (cfg.Mode == ModeWrite || cfg.Sequence != Sequence{}) {
		return stats, invalid("a format needs a mode with packets, and takes the place of sequence numbers")
	}
	if cfg.Rate < 0 {
		return stats, invalid("the rate can't be negative")
	}
	s := &sender{cfg: cfg, data: data, request: hello{mode: cfg.Mode, size: uint32(cfg.PacketSize), indexed: cfg.Mode == ModeUD}}
	if cfg.Mode.isUDP() {
		err = s.overSocket(ctx, address)
	} else {
		err = s.overRDMA(ctx, address)
	}
	return s.stats, err
}

type sender struct {
	cfg     SendConfig
	request hello
	data    io.Reader
	stats   SendStats
	start   time.Time
	due     time.Time // when the rate allows more
}

// An outlet sends packets.
type outlet interface {
	// buffer waits until a packet may be sent, and returns the memory for it.
	buffer(ctx context.Context) ([]byte, error)

	// send sends the start of the last buffer, at the latest on flush.
	send(length int) error
	flush() error
}

// paceSlack is how far a sender may be from its rate before it sleeps, or
// stops trying to catch up.
const paceSlack = 2 * time.Millisecond

// sent counts data that took wire bytes, and says how long the rate needs.
func (s *sender) sent(data, wire int) time.Duration {
	s.stats.Bytes += int64(data)
	if s.cfg.Progress != nil {
		s.cfg.Progress(s.stats.Bytes)
	}
	if s.cfg.Rate == 0 {
		return 0
	}
	now := time.Now()
	if earliest := now.Add(-paceSlack); s.due.Before(earliest) {
		s.due = earliest
	}
	s.due = s.due.Add(time.Duration(float64(wire) / s.cfg.Rate * float64(time.Second)))
	return s.due.Sub(now)
}

// A countingReader counts what an Encoder reads.
type countingReader struct {
	io.Reader
	count int
}

func (r *countingReader) Read(b []byte) (int, error) {
	n, err := r.Reader.Read(b)
	r.count += n
	return n, err
}

// sendPackets sends all the data, and returns the mark that is to follow it.
func (s *sender) sendPackets(ctx context.Context, out outlet) (endMark, error) {
	s.start = time.Now()
	data := &countingReader{Reader: bufio.NewReaderSize(s.data, 256<<10)}
	plain, encode := &plainEncoder{cfg: &s.cfg}, s.cfg.Encoder
	if encode == nil {
		encode = plain.encode
	}
	for {
		packet, err := out.buffer(ctx)
		if err != nil {
			return endMark{}, err
		}
		data.count = 0
		length, err := encode(packet, data)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return endMark{}, err
		}
		if err := out.send(length); err != nil {
			return endMark{}, err
		}
		s.stats.Packets++
		if pause := s.sent(data.count, length); pause > paceSlack/2 {
			if err := out.flush(); err != nil {
				return endMark{}, err
			}
			sleep(ctx, pause, nil)
		}
	}
	s.stats.Elapsed = time.Since(s.start)
	next, _ := plain.number()
	return endMark{numbered: s.cfg.Sequence.Width > 0, next: next, count: s.stats.Packets}, out.flush()
}
