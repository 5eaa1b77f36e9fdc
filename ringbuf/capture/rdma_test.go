package capture

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

var handshakeModes = []Mode{ModeWrite, ModeSend, ModeUD}

func eachMode(t *testing.T, modes []Mode, test func(*testing.T, Mode)) {
	for _, mode := range modes {
		t.Run(mode.String(), func(t *testing.T) { test(t, mode) })
	}
}

// The reader is so slow that it starts only once the ring is full.
func TestFromSenderToFiles(t *testing.T) {
	skipBulkIfShort(t)
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		testenv.CheckLeaks(t)
		packetSize, size := 6456, 10*ringtest.BlockSize+6456
		var loss *testenv.Impairment
		switch mode { // send mode takes the values above
		case ModeWrite:
			size += 1234
		case ModeUD:
			packetSize = 3228
		}
		if mode != ModeUD {
			loss = testenv.Impair(t, testenv.Faults{LossPercent: 2})
		}
		data := ringtest.Data(1, size)
		dir := t.TempDir()
		before := time.Now().Truncate(time.Second)
		s := newStation(t, onDeviceB(), telescope, Config{Mode: mode, PacketSize: packetSize, Single: true, Header: ringtest.Header(t, "FILE_SIZE 2000000")})
		sent := s.send(bytes.NewReader(data), SendConfig{})
		s.awaitFull()
		disk, err := dada.StartDiskWriter(t.Context(), s.ring, dada.DiskConfig{Dir: dir, Single: true})
		check.OK(t, err)
		check.OK(t, errors.Join(sent(), disk.Wait(ringtest.Context(t))))

		names, got := ringtest.ReadFiles(t, dir)
		if len(names) != 3 || sha256.Sum256(got) != sha256.Sum256(data) {
			t.Errorf("%d bytes became %d others, in %q", size, len(got), names)
		}
		h, err := dada.ReadHeader(filepath.Join(dir, names[0]))
		check.OK(t, err)
		if start, err := h.UTCStart(); start.Before(before) || start.After(time.Now()) {
			t.Errorf("UTC_START is %v: %v", start, err)
		}
		want := Stats{Observations: 1, Bytes: int64(size), Packets: int64(size / packetSize)}
		if mode == ModeWrite {
			want.Packets = 11
		}
		if got := s.wait(); got != want {
			t.Errorf("counted %+v, want %+v", got, want)
		}
		if loss != nil && loss.Dropped() == 0 {
			t.Error("the wire lost nothing")
		}
	})
}

func TestStreamsEndAnywhere(t *testing.T) {
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		s := newStation(t, onDeviceB(), small, Config{Mode: mode})
		for _, size := range []int{0, 1, 2 * small.BlockSize, 9*small.BlockSize + 100} {
			data := ringtest.Data(1, size)
			sent := s.send(bytes.NewReader(data), SendConfig{})
			if mode != ModeWrite {
				data = append(bytes.Clone(data), make([]byte, -size&(DefaultPacketSize-1))...)
			}
			s.wantData(data)
			check.OK(t, sent())
		}
		s.stop()
		if stats := s.wait(); stats.Observations != 4 || stats.Interrupted+stats.Moved != 0 {
			t.Errorf("%+v", stats)
		}
	})
}

func TestBlocksLongerThanOneWrite(t *testing.T) {
	skipBulkIfShort(t)
	s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: 2 * (maxChunk - 100), Blocks: 2}, Config{Single: true})
	data := ringtest.Data(1, 3*(maxChunk-100)) // ends where a Write does
	sent := s.send(bytes.NewReader(data), SendConfig{})
	s.wantData(data)
	check.OK(t, sent())
}

// wantPlacedOrZeroed checks each packet's place against the counters.
func wantPlacedOrZeroed(t *testing.T, got, want []byte, size int, stats Stats) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d bytes, want %d: %+v", len(got), len(want), stats)
	}
	var zeroed int64
	zeros := make([]byte, size)
	for at := 0; at < len(want); at += size {
		if packet := got[at:][:size]; bytes.Equal(packet, zeros) {
			zeroed++
		} else if !bytes.Equal(packet, want[at:][:size]) {
			t.Fatalf("packet %d is neither itself nor zeros", at/size)
		}
	}
	if zeroed == 0 || zeroed != stats.Missing || stats.Packets+zeroed != int64(len(want)/size) {
		t.Errorf("%d of %d packets are zeros: %+v", zeroed, len(want)/size, stats)
	}
}

func TestDatagramsUnderLoss(t *testing.T) {
	skipBulkIfShort(t)
	const strip, stored = 16, 3228
	_, b := testenv.Devices()
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 4, DuplicatePercent: 4}, b)
	sequence := Sequence{Offset: 3, Width: 2, LittleEndian: true, First: new(uint64(65000))} // wraps
	// So few receives run out of credit unless losses are made good.
	s := newStation(t, onDeviceB(), telescope, Config{Mode: ModeUD, PacketSize: strip + stored, Strip: strip, Sequence: sequence, Depth: 16, Single: true})
	data := ringtest.Data(1, 9*ringtest.BlockSize)
	sent := s.send(bytes.NewReader(data), SendConfig{HeaderSize: strip, Sequence: sequence})
	_, got := s.read()
	check.OK(t, sent())
	stats := s.wait()
	wantPlacedOrZeroed(t, got, data, stored, stats)
	if loss.Dropped() == 0 || stats.Moved == 0 || stats.Duplicates == 0 {
		t.Errorf("the wire lost %d: %+v", loss.Dropped(), stats)
	}
}

func TestFullRingDropsAndCounts(t *testing.T) {
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		t.Parallel() // each waits for a reader that never comes
		s := newStation(t, onDeviceB(), small, Config{Mode: mode, Drop: true, Single: true})
		data := ringtest.Data(1, 10*small.BlockSize)
		check.OK(t, s.send(bytes.NewReader(data), SendConfig{})())
		want := Stats{Observations: 1, Bytes: int64(4 * small.BlockSize), Packets: 32, Dropped: 48}
		if mode == ModeWrite {
			want.Packets, want.Dropped = 4, 6
		}
		if got := s.wait(); got != want {
			t.Errorf("counted %+v, want %+v", got, want)
		}
		s.wantData(data[:want.Bytes])
	})
}

func TestStopOnAFullRingEndsTheTransfer(t *testing.T) {
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		s := newStation(t, onDeviceB(), small, Config{Mode: mode})
		data := ringtest.Data(1, 10*small.BlockSize)
		sent := s.send(bytes.NewReader(data), SendConfig{})
		check.Eventually(t, "the ring is full", func() bool {
			return s.Stats().Packets == map[bool]int64{true: 4, false: 32}[mode == ModeWrite]
		})
		s.stop()
		s.wait()
		s.wantData(data[:4*small.BlockSize])
		if err := sent(); !errors.Is(err, errPeerLost) {
			t.Errorf("the sender got %v", err)
		}
	})
}

func TestDeadSenderEndsTheTransfer(t *testing.T) {
	for _, how := range []string{"disconnected", "unplugged"} {
		t.Run(how, func(t *testing.T) {
			if how == "unplugged" && testing.Short() {
				t.Skip("takes as long as the probe's retries")
			}
			s := newStation(t, onDeviceB(), small, Config{Single: true})
			data := ringtest.Data(1, 2*small.BlockSize+100)
			source, release := stalling(data)
			sent := s.send(source, SendConfig{})
			check.Eventually(t, "two blocks have arrived", func() bool { return s.Stats().Packets == 2 })
			if how == "unplugged" {
				testenv.Impair(t, testenv.Faults{LossPercent: 100})
			} else {
				release()
			}
			s.wantData(data[:2*small.BlockSize])
			release()
			if sent() == nil || s.wait().Interrupted != 1 {
				t.Errorf("nobody noticed: %+v", s.Stats())
			}
		})
	}
}

// pinnedThreads lists this process's threads that may run only on CPU 0.
func pinnedThreads() []string {
	threads, _ := filepath.Glob("/proc/self/task/*/status")
	return slices.DeleteFunc(threads, func(name string) bool {
		status, _ := os.ReadFile(name)
		return !bytes.Contains(status, []byte("Cpus_allowed_list:\t0\n"))
	})
}

func TestIdleReceiverLeavesNothingInTheRing(t *testing.T) {
	eachMode(t, []Mode{ModeWrite, ModeUDP}, func(t *testing.T, mode Mode) {
		testenv.CheckLeaks(t)
		earlier := pinnedThreads() // the last receiver's may still be there
		s := newStation(t, onDeviceB(), small, Config{Mode: mode, ArrivalOrder: true, CPU: new(0)})
		check.Eventually(t, "a new thread is pinned", func() bool {
			return slices.ContainsFunc(pinnedThreads(), func(name string) bool { return !slices.Contains(earlier, name) })
		})
		check.OK(t, s.Close())
		s.wait()
		for _, ring := range []*ringbuf.Ring{s.ring, s.ring.Headers()} {
			if status, err := ring.Status(); err != nil || status.Writer != (ringbuf.WriterStatus{}) {
				t.Errorf("%+v, %v", status.Writer, err)
			}
		}
		if err := s.Run(t.Context()); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Run after Close: %v", err)
		}
	})
}

func TestRefusals(t *testing.T) {
	a, b := testenv.Devices()
	b.SetMTU(t, 1500)
	ring := ringtest.New(t, telescope)
	for want, cfg := range map[string]Config{
		"are 412800 and 421056":  {Mode: ModeUDP, PacketSize: 8256},
		"exceed the MTU of 4096": {Mode: ModeUD, PacketSize: 6456},
		"exceed the MTU of 1024": {Mode: ModeUD, PacketSize: 3228},
		"udp mode can":           {Mode: ModeRaw, PacketSize: 6414},
		"outside a packet":       {Mode: ModeSend, PacketSize: 3228, Sequence: Sequence{Offset: 3225, Width: 4}},
		"1 to 8 bytes wide":      {Mode: ModeSend, PacketSize: 3228, Sequence: Sequence{Offset: 8}},
		"no packets to strip":    {Strip: 8},
		"QP number":              {Static: &Peer{}},
		"CPU 999":                {CPU: new(999)},
		"OBS_OFFSET":             {Header: ringtest.Header(t, "OBS_OFFSET soon")},
	} {
		if cfg.Header == nil {
			cfg.Header = new(dada.Header)
		}
		if cfg.Mode == ModeRaw && b.IsEmulatedCard() { // only Soft-RoCE refuses it
			continue
		}
		cfg.ArrivalOrder = cfg.Mode.isUDP()
		_, err := Listen(t.Context(), onDeviceB(), ring, cfg)
		check.Says(t, err, want)
	}
	s := newStation(t, onDeviceB(), small, Config{Mode: ModeSend, Single: true})
	for want, cfg := range map[string]SendConfig{
		"receiver is in send mode": {Source: a.IPv4},
		"takes packets of 1024":    {Source: a.IPv4, Mode: ModeSend, PacketSize: 512},
	} {
		_, err := Send(ringtest.Context(t), s.Addr().String(), strings.NewReader("data"), cfg)
		check.Says(t, err, want)
	}
	data := ringtest.Data(1, DefaultPacketSize)
	check.OK(t, s.send(bytes.NewReader(data), SendConfig{})())
	s.wantData(data)
}

func TestRegistrations(t *testing.T) {
	a, _ := testenv.Devices()
	device, err := uverbs.Open(a.Name)
	check.OK(t, err)
	ring := ringtest.New(t, telescope)
	ringtest.CloseLater(t, device)
	pd, err := device.AllocPD()
	check.OK(t, err)
	for limit, want := range map[uint64]int{device.Attr().MaxMRSize: 1, 3 * 413696: 3, 413696: 8} {
		region, err := register(pd, ring, uverbs.LocalWrite, limit)
		check.OK(t, err)
		first, last := region.Local(0, 0, 1), region.Local(7, 5, ringtest.BlockSize-5)
		if len(region.mrs) != want || !last.Valid() || last.Addr-first.Addr != 7*413696+5 || (last.Key == first.Key) != (want == 1) {
			t.Errorf("limit %d: %d regions, from %+v to %+v", limit, len(region.mrs), first, last)
		}
		if region.Local(0, 1, ringtest.BlockSize).Valid() || region.Remote(8, 0, 1).Valid() {
			t.Error("a slice outside the blocks is valid")
		}
		check.OK(t, region.Close())
	}
	_, err = register(pd, ring, uverbs.LocalWrite, 4096)
	check.Says(t, err, "exceed the device's limit")
}

func TestStaticSetUpWithACSender(t *testing.T) {
	a, _ := testenv.Devices()
	program := testenv.BuildC(t, "testdata/sender.c", "-libverbs")
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		size := 9*small.BlockSize + DefaultPacketSize
		if mode == ModeUD { // nothing holds this sender back
			size = small.BlockSize + DefaultPacketSize
		}
		data, file := ringtest.Data(1, size), filepath.Join(t.TempDir(), "data")
		check.OK(t, os.WriteFile(file, data, 0o600))
		start := func() (*testenv.Process, io.WriteCloser) {
			stdin, tell, err := os.Pipe()
			check.OK(t, err)
			ringtest.CloseLater(t, stdin)
			args := []string{mode.String(), a.Name, strconv.Itoa(a.GIDIndex(t, a.IPv4)), file, strconv.Itoa(DefaultPacketSize)}
			return testenv.Start(t, testenv.Command{Path: program, Args: args, Stdin: stdin}), tell
		}
		sender, tell := start()
		qpn, err := strconv.ParseUint(sender.WaitFor("qpn "), 10, 24)
		check.OK(t, err)
		s := newStation(t, onDeviceB(), small, Config{Mode: mode, ArrivalOrder: mode == ModeUD, Static: &Peer{Addr: a.IPv4, QPN: uint32(qpn)}})
		e := s.Endpoint()
		if mode == ModeWrite && (e.Stride != s.ring.Stride() || e.RKey == 0 || e.Address == 0) {
			t.Errorf("%+v", e)
		}
		finish := func() {
			_, err := fmt.Fprintln(tell, e.GID, e.QPN, e.PSN, e.QKey)
			check.OK(t, errors.Join(err, tell.Close()))
			s.wantData(data)
			if result := sender.Wait(); result.Status != 0 {
				t.Errorf("%+v", result)
			}
		}
		finish()
		if mode == ModeUD { // the same endpoint serves the next observation
			sender, tell = start()
			check.Eventually(t, "the receiver is ready again", func() bool {
				status, err := s.ring.Status()
				return err == nil && status.Writer.OpenBlocks >= 2
			})
			sender.WaitFor("qpn ")
			finish()
		}
		s.stop()
		s.wait()
	})
}

func TestExampleProgram(t *testing.T) {
	skipBulkIfShort(t)
	dir := t.TempDir()
	testenv.Run(t, testenv.Command{Path: testenv.Build(t, "../../examples/ringbuf"), Args: []string{dir}})
	_, got := ringtest.ReadFiles(t, dir)
	ringtest.Equal(t, got, bytes.Repeat([]byte("voltages"), 125_000))
}
