package capture

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"syscall"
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

	// Sequence numbers the packets. Beyond HeaderSize, it overwrites data.
	Sequence Sequence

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
	if cfg.Rate < 0 {
		return stats, invalid("the rate can't be negative")
	}
	if q := cfg.Sequence; q.Offset+q.Width > cfg.HeaderSize {
		slog.Warn("sequence numbers will overwrite data, since they lie outside the packet's header", "header_bytes", cfg.HeaderSize)
	}
	s := &sender{cfg: cfg, data: data}
	if cfg.Mode.isUDP() {
		err = s.overSocket(ctx, address)
	} else {
		err = s.overRDMA(ctx, address)
	}
	return s.stats, err
}

type sender struct {
	cfg   SendConfig
	data  io.Reader
	stats SendStats
	start time.Time
	due   time.Time // when the rate allows more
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

// read fills b, and reports whether the data has ended.
func (s *sender) read(b []byte) (n int, ended bool, err error) {
	for n < len(b) && err == nil {
		var more int
		more, err = s.data.Read(b[n:])
		n += more
	}
	if errors.Is(err, io.EOF) {
		return n, true, nil
	}
	return n, false, err
}

// sendPackets sends all the data, and returns the mark that is to follow it.
func (s *sender) sendPackets(ctx context.Context, out outlet) (endMark, error) {
	s.data, s.start = bufio.NewReaderSize(s.data, 256<<10), time.Now()
	sequence := s.cfg.Sequence
	mark := endMark{numbered: sequence.Width > 0}
	if sequence.First != nil {
		mark.next = *sequence.First
	}
	for ended := false; !ended; {
		packet, err := out.buffer(ctx)
		if err != nil {
			return mark, err
		}
		payload := packet[s.cfg.HeaderSize:]
		var n int
		if n, ended, err = s.read(payload); err != nil {
			return mark, err
		} else if n == 0 {
			break
		} else if n < len(payload) {
			slog.Warn("padding the last packet with zeros", "bytes", len(payload)-n)
			clear(payload[n:])
		}
		clear(packet[:s.cfg.HeaderSize])
		for i := range sequence.Width {
			packet[sequence.Offset+i] = byte(mark.next >> sequence.shift(i))
		}
		if err := out.send(len(packet)); err != nil {
			return mark, err
		}
		mark.next += cmp.Or(sequence.Step, 1)
		mark.count++
		s.stats.Packets++
		if pause := s.sent(n, len(packet)); pause > paceSlack/2 {
			if err := out.flush(); err != nil {
				return mark, err
			}
			sleep(ctx, pause, nil)
		}
	}
	s.stats.Elapsed = time.Since(s.start)
	return mark, out.flush()
}

const (
	// Over UDP the end mark is repeated, and held back so as not to overtake.
	endMarkRepeats = 3
	endMarkPause   = 20 * time.Millisecond
)

func (s *sender) overSocket(ctx context.Context, address string) (err error) {
	var dialer net.Dialer
	if s.cfg.Source.IsValid() { // this also chooses the interface for multicast
		dialer.LocalAddr = net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.cfg.Source, 0))
	}
	to, err := resolve(ctx, address)
	if err != nil {
		return err
	}
	conn, err := dialer.DialContext(ctx, "udp", to.String())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	mark, err := s.sendPackets(ctx, &socketOutlet{conn, make([]byte, s.cfg.PacketSize)})
	for i := 0; i < endMarkRepeats && err == nil; i++ {
		sleep(ctx, endMarkPause, nil)
		// The receiver may well have left after the first.
		if _, err = conn.Write(mark.encode()); i > 0 && errors.Is(err, syscall.ECONNREFUSED) {
			return nil
		}
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w: nothing is capturing UDP there", err)
	}
	return err
}

type socketOutlet struct {
	conn   net.Conn
	packet []byte
}

func (o *socketOutlet) buffer(ctx context.Context) ([]byte, error) { return o.packet, ctx.Err() }
func (o *socketOutlet) flush() error                               { return nil }

func (o *socketOutlet) send(length int) error {
	_, err := o.conn.Write(o.packet[:length])
	return err
}
