package capture

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	telescope = ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: ringtest.Blocks}
	small     = ringbuf.Config{BlockSize: 8 * DefaultPacketSize, Blocks: 4}
)

// skipBulkIfShort spares the race detector, under emulation, the tests that
// differ from the others only in the megabytes that they move.
func skipBulkIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("moves megabytes")
	}
}

// A station is a ring with a running receiver.
type station struct {
	*Receiver
	t      *testing.T
	ring   *ringbuf.Ring
	reader *dada.Reader
	stop   context.CancelFunc
	result chan error
}

// onDeviceB is where receivers listen. Senders are on device A.
func onDeviceB() string {
	_, b := testenv.Devices()
	return netip.AddrPortFrom(b.IPv4, 0).String()
}

func newStation(t *testing.T, address string, geometry ringbuf.Config, cfg Config) *station {
	t.Helper()
	s := &station{t: t, ring: ringtest.New(t, geometry), result: make(chan error, 1)}
	if cfg.Header == nil {
		cfg.Header = ringtest.Header(t, "SOURCE J0437-4715\nUTC_START unset # stamped")
	}
	if cfg.IdleTimeout == 0 {
		cfg.IdleTimeout = -1 // a busy machine is no dead sender
	}
	ctx, stop := context.WithCancel(ringtest.Context(t))
	var err error
	s.Receiver, err = Listen(ctx, address, s.ring, cfg)
	check.OK(t, err)
	ringtest.CloseLater(t, s.Receiver)
	s.stop = stop
	go func() { s.result <- s.Run(ctx) }()
	return s
}

// wait waits for Run to succeed.
func (s *station) wait() Stats {
	s.t.Helper()
	check.OK(s.t, <-s.result)
	return s.Stats()
}

// send starts a sender across the wire, and returns a wait for its result.
func (s *station) send(data io.Reader, cfg SendConfig) (wait func() error) {
	cfg.Mode = s.cfg.Mode
	if !cfg.Mode.isUDP() {
		a, _ := testenv.Devices()
		cfg.Source = a.IPv4
	}
	ctx, result := ringtest.Context(s.t), make(chan error, 1)
	go func() {
		_, err := Send(ctx, s.Addr().String(), data, cfg)
		result <- err
	}()
	return func() error { return <-result }
}

// read takes the next observation from the ring.
func (s *station) read() (*dada.Header, []byte) {
	s.t.Helper()
	ctx := ringtest.Context(s.t)
	var err error
	if s.reader == nil {
		s.reader, err = dada.LockReader(ctx, s.ring)
		check.OK(s.t, err)
		ringtest.CloseLater(s.t, s.reader)
	}
	header, err := s.reader.ReadHeader(ctx)
	check.OK(s.t, err)
	var data bytes.Buffer
	_, err = io.Copy(&data, s.reader.Data().Stream(ctx))
	check.OK(s.t, err)
	return header, data.Bytes()
}

func (s *station) wantData(want []byte) {
	s.t.Helper()
	_, got := s.read()
	ringtest.Equal(s.t, got, want)
}

// awaitFull waits until the receiver has published all blocks but the one that
// it keeps open.
func (s *station) awaitFull() {
	s.t.Helper()
	check.Eventually(s.t, "the ring is full", func() bool {
		status, err := s.ring.Status()
		return err == nil && status.FreeBlocks <= 1
	})
}

// stalling yields data, and then waits for release before it fails.
func stalling(data []byte) (r io.Reader, release func()) {
	rest, w := io.Pipe()
	return io.MultiReader(bytes.NewReader(data), rest), func() { w.CloseWithError(errors.New("the source broke")) }
}
