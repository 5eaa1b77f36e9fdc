// Package loopback runs a UDP capture on this host, for tests that need no RDMA.
package loopback

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// Address is where stations listen.
const Address = "127.0.0.1:0"

// A Station is a ring with a running receiver and a reader.
type Station struct {
	*capture.Receiver
	Ring *ringbuf.Ring

	t            testing.TB
	stop         context.CancelFunc
	result       func() error
	observations chan Observation
}

// An Observation is what a reader got.
type Observation struct {
	Header *dada.Header
	Offset int64 // OBS_OFFSET
	Data   []byte
	Gaps   []ringbuf.Gap // counted from the start of Data
}

// Start makes a ring and captures into it.
func Start(t testing.TB, geometry ringbuf.Config, cfg capture.Config) *Station {
	t.Helper()
	return StartOn(t, ringtest.New(t, geometry), cfg)
}

// StartOn captures into a ring, in ModeUDP. Silence ends no observation unless
// cfg says so.
func StartOn(t testing.TB, ring *ringbuf.Ring, cfg capture.Config) *Station {
	t.Helper()
	cfg.Mode = capture.ModeUDP
	cfg.IdleTimeout = cmp.Or(cfg.IdleTimeout, -1)
	reading, stopReading := context.WithCancel(ringtest.Context(t))
	running, stop := context.WithCancel(reading)
	receiver, err := capture.Listen(running, Address, ring, cfg)
	if err != nil {
		stop()
		stopReading()
		t.Fatal(err)
	}
	s := &Station{Receiver: receiver, Ring: ring, t: t, stop: stop, observations: make(chan Observation, 1000)}
	reader := check.Must(dada.LockReader(reading, ring))
	var readers sync.WaitGroup
	readers.Go(func() {
		defer close(s.observations)
		for o, err := read(reading, reader); err == nil; o, err = read(reading, reader) {
			s.observations <- o
		}
	})
	result := make(chan error, 1)
	go func() { result <- receiver.Run(running) }()
	s.result = sync.OnceValue(func() error {
		err := <-result
		for reading.Err() == nil && check.Must(ring.Status()).UsedBlocks > 0 {
			time.Sleep(time.Millisecond)
		}
		stopReading()
		readers.Wait()
		return errors.Join(err, receiver.Close(), reader.Close())
	})
	t.Cleanup(func() { _, _ = s.Stop() })
	return s
}

func read(ctx context.Context, reader *dada.Reader) (o Observation, err error) {
	if o.Header, err = reader.ReadHeader(ctx); err != nil {
		return o, err
	}
	o.Offset = check.Must(o.Header.Int("OBS_OFFSET"))
	for last := false; !last; {
		block, err := reader.Data().Next(ctx)
		if err != nil {
			return o, err
		}
		for _, g := range check.Must(reader.Data().Gaps()) {
			g.Offset += int64(len(o.Data))
			if n := len(o.Gaps); n > 0 && o.Gaps[n-1].End() == g.Offset {
				o.Gaps[n-1].Length += g.Length
			} else {
				o.Gaps = append(o.Gaps, g)
			}
		}
		o.Data, last = append(o.Data, block.Data...), block.Last
		if err := reader.Data().Release(); err != nil {
			return o, err
		}
	}
	return o, nil
}

// Send sends datagrams to the first address.
func (s *Station) Send(packets ...[]byte) { s.SendTo(0, packets...) }

// SendTo sends datagrams to one of the addresses.
func (s *Station) SendTo(address int, packets ...[]byte) {
	s.t.Helper()
	conn := check.Must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer conn.Close()
	for _, packet := range packets {
		_, err := conn.WriteToUDPAddrPort(packet, s.Addrs()[address])
		check.OK(s.t, err)
	}
}

// Next waits for an observation to end.
func (s *Station) Next() Observation {
	s.t.Helper()
	o, ok := <-s.observations
	if !ok {
		s.t.Fatalf("no further observation came: %+v", s.Stats())
	}
	return o
}

// Stop returns the observations that Next has not, and the result of Run.
func (s *Station) Stop() (rest []Observation, err error) {
	s.stop()
	err = s.result()
	for o := range s.observations {
		rest = append(rest, o)
	}
	return rest, err
}

// StopWithOne stops a run that must have succeeded, with one more observation.
func (s *Station) StopWithOne() Observation {
	s.t.Helper()
	rest, err := s.Stop()
	if err != nil || len(rest) != 1 {
		s.t.Fatalf("got %d observations, %v, %+v", len(rest), err, s.Stats())
	}
	return rest[0]
}

// Want checks the data, and the gaps as offset and length in turn.
func (o Observation) Want(t testing.TB, data []byte, gaps ...int) {
	t.Helper()
	ringtest.Equal(t, o.Data, data)
	var got []int
	for _, g := range o.Gaps {
		got = append(got, int(g.Offset), int(g.Length))
	}
	if !slices.Equal(got, gaps) {
		t.Errorf("got the gaps %v, want %v", got, gaps)
	}
}

// WantStart checks UTC_START and OBS_OFFSET.
func (o Observation) WantStart(t testing.TB, utcStart string, offset int) {
	t.Helper()
	if got, _ := o.Header.Get("UTC_START"); got != utcStart || o.Offset != int64(offset) {
		t.Errorf("the observation starts at %s + %d, want %s + %d", got, o.Offset, utcStart, offset)
	}
}

// Encode returns the packets that an Encoder makes of data.
func Encode(cfg capture.SendConfig, data []byte) (packets [][]byte) {
	for source := bytes.NewReader(data); ; {
		packet := bytes.Repeat([]byte{0xee}, cfg.PacketSize)
		length, err := cfg.Encoder(packet, source)
		if errors.Is(err, io.EOF) {
			return packets
		}
		packets = append(packets, packet[:check.Must(length, err)])
	}
}

// CPUTime returns what this process has used.
func CPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // can't fail with these arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
