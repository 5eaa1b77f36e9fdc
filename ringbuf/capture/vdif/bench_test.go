package vdif_test

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/internal/testkit/ringtest/loopback"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/vdif"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const (
	benchFrameSize = 1056
	benchBurst     = 56 // frames in a datagram
	benchFrames    = 512 * benchBurst
)

// A bench is a receiver whose socket is filled before it runs, so that only its
// own work is timed. The kernel hands it frames in bursts, which costs least,
// and so shows the placing most.
type bench struct {
	cfg    capture.Config
	frames []byte
	ring   *ringbuf.Ring
	spent  time.Duration
	placed int64
}

func (c *bench) run(b *testing.B) {
	ctx, stop := context.WithCancel(b.Context())
	c.cfg.Mode = capture.ModeUDP
	receiver := check.Must(capture.Listen(ctx, loopback.Address, c.ring, c.cfg))
	stop()
	conn := check.Must(net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(receiver.Addr())))
	check.OK(b, check.Must(conn.SyscallConn()).Control(func(fd uintptr) {
		check.OK(b, unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, benchFrameSize))
	}))
	for burst := range slices.Chunk(c.frames, benchBurst*benchFrameSize) {
		check.Must(conn.Write(burst))
	}
	start := loopback.CPUTime()
	check.OK(b, receiver.Run(ctx))
	c.spent += loopback.CPUTime() - start
	c.placed += receiver.Stats().Packets

	reader := check.Must(dada.LockReader(b.Context(), c.ring))
	check.Must(reader.ReadHeader(b.Context()))
	check.Must(io.Copy(io.Discard, reader.Data().Stream(b.Context())))
	check.OK(b, errors.Join(reader.Close(), receiver.Close(), conn.Close()))
}

// BenchmarkPlacing captures VDIF of 8 threads, in the order in which the EVN
// sends them, in turn with as many packets under plain numbers.
func BenchmarkPlacing(b *testing.B) {
	defer slog.SetLogLoggerLevel(slog.SetLogLoggerLevel(slog.LevelError))
	ring := ringtest.New(b, ringbuf.Config{BlockSize: 1024 * benchFrameSize, Blocks: benchFrames/1024 + 2})
	plain := &bench{ring: ring, cfg: capture.Config{PacketSize: benchFrameSize, Sequence: capture.Sequence{Width: 8}, Header: new(dada.Header)}}
	framed := &bench{ring: ring, cfg: capture.Config{PacketSize: benchFrameSize}}
	threads := []int{1, 3, 5, 7, 0, 2, 4, 6}
	check.OK(b, vdif.Stream{Threads: threads, FramesPerSecond: 1600}.Configure(&framed.cfg))
	for i := range uint32(benchFrames) {
		packet := make([]byte, benchFrameSize)
		binary.BigEndian.PutUint64(packet, uint64(i))
		plain.frames = append(plain.frames, packet...)
		check.Must(binary.Encode(packet, binary.LittleEndian, []uint32{i / 8 / 1600, i / 8 % 1600, benchFrameSize / 8, uint32(threads[i%8]) << 16}))
		framed.frames = append(framed.frames, packet...)
	}
	for b.Loop() {
		plain.run(b)
		framed.run(b)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(framed.spent)/float64(framed.placed), "ns/packet")
	b.ReportMetric(float64(plain.spent)/float64(plain.placed), "plain-ns/packet")
}
