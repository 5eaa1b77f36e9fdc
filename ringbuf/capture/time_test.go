package capture

import (
	"bytes"
	"context"
	"errors"
	"io"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const fixedStart = "UTC_START 2024-05-06-07:08:09"

func TestDroppedDataLeavesAGap(t *testing.T) {
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		s := newStation(t, onDeviceB(), small, Config{Mode: mode, Drop: true, Single: true})
		data := ringtest.Data(1, 200*small.BlockSize)
		source, feed := io.Pipe()
		sent := s.send(source, SendConfig{Rate: 2e6}) // at this rate each packet is sent on its own
		check.Must(feed.Write(data[:20*small.BlockSize]))
		check.Eventually(t, "data is dropped", func() bool { return s.Stats().Dropped > 0 })
		dir := t.TempDir()
		disk := check.Must(dada.StartDiskWriter(t.Context(), s.ring, dada.DiskConfig{Dir: dir, Single: true}))
		fed := 20
		for before := s.Stats().Packets + 16; s.Stats().Packets < before && fed < 200; fed++ {
			check.Eventually(t, "the reader catches up", func() bool { return check.Must(s.ring.Status()).UsedBlocks == 0 })
			check.Must(feed.Write(data[fed*small.BlockSize:][:small.BlockSize]))
			time.Sleep(10 * time.Millisecond)
		}
		check.OK(t, errors.Join(feed.Close(), sent(), disk.Wait(ringtest.Context(t))))

		names, got := ringtest.ReadFiles(t, dir)
		file := check.Must(dada.Open(filepath.Join(dir, names[0])))
		defer file.Close()
		gaps, want := check.Must(file.Gaps()), data[:fed*small.BlockSize]
		if len(gaps) == 0 || gaps[0].End() == int64(len(want)) {
			t.Fatalf("no data follows a gap: %v, %+v", gaps, s.wait())
		}
		for _, g := range gaps {
			clear(want[g.Offset:g.End()])
		}
		ringtest.Equal(t, got, want)
	})
}

func TestSecondStreamCannotClaimAFixedStart(t *testing.T) {
	eachMode(t, handshakeModes, func(t *testing.T, mode Mode) {
		s := newStation(t, onDeviceB(), small, Config{Mode: mode, Header: ringtest.Header(t, fixedStart)})
		data := ringtest.Data(1, DefaultPacketSize)
		check.OK(t, s.send(bytes.NewReader(data), SendConfig{})())
		s.wantData(data)
		check.Says(t, s.send(bytes.NewReader(data), SendConfig{})(), "can't be known")
		check.Is(t, <-s.result, ErrTimeUnknown, "UTC_START")
	})
}

func TestNumberedStreamsShareAFixedStart(t *testing.T) {
	s := newStation(t, onDeviceB(), small, Config{Mode: ModeSend, Sequence: numbered, Header: ringtest.Header(t, fixedStart)})
	send := func(first uint64) error {
		return s.send(bytes.NewReader(make([]byte, 2*(DefaultPacketSize-8))), SendConfig{HeaderSize: 8, Sequence: Sequence{Width: 8, First: &first}})()
	}
	for _, first := range []uint64{10, 50} {
		check.OK(t, send(first))
		if header, _ := s.read(); check.Must(header.Int("OBS_OFFSET")) != int64(first-10)*DefaultPacketSize {
			t.Errorf("the stream from %d has the header\n%s", first, header)
		}
	}
	check.OK(t, send(0))
	check.Is(t, <-s.result, ErrTimeUnknown, "as after a restart")
}

func TestUnnumberedDatagramsUnderLoss(t *testing.T) {
	_, b := testenv.Devices()
	s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: 64 * DefaultPacketSize, Blocks: 8}, Config{Mode: ModeUD, Single: true})
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 5}, b)
	data := ringtest.Data(1, 400*DefaultPacketSize)
	sent := s.send(bytes.NewReader(data), SendConfig{})
	_, got := s.read()
	check.OK(t, sent())
	wantPlacedOrZeroed(t, got, data, DefaultPacketSize, s.wait())
	if loss.Dropped() == 0 {
		t.Error("the wire lost nothing")
	}
}

// dial connects a sender whose requests the test makes itself.
func (s *station) dial(h hello) *queueOutlet {
	ctx := ringtest.Context(s.t)
	a, _ := testenv.Devices()
	conn := check.Must(rdmacm.Resolve(ctx, s.Addr().String(), rdmacm.Config{Source: a.IPv4}))
	out := check.Must((&sender{cfg: SendConfig{Mode: h.mode}, request: h}).connect(ctx, conn))
	s.t.Cleanup(func() { check.OK(s.t, errors.Join(out.close(), conn.Close())) })
	return out
}

// Firmware of protocol version 1 puts no count beside its datagrams.
func TestUncountedDatagramsAreCheckedByTheEndMark(t *testing.T) {
	for sent, want := range map[int64]error{2: nil, 3: ErrTimeUnknown} {
		ctx, s := ringtest.Context(t), newStation(t, onDeviceB(), small, Config{Mode: ModeUD, Single: true})
		out := s.dial(hello{mode: ModeUD})
		for _, datagram := range [][]byte{packet(1), packet(2), endMark{count: sent}.encode()} {
			length := copy(check.Must(out.buffer(ctx)), datagram)
			check.OK(t, errors.Join(out.queue(work.Send{Op: work.OpSend, Dest: out.dest}, length), out.flush()))
		}
		if err := <-s.result; !errors.Is(err, want) {
			t.Errorf("with %d sent, got %v", sent, err)
		}
		s.wantData(slices.Concat(packet(1), packet(2)))
	}
}

// The sender goes as fast as it can, so each stop meets requests on their way.
func TestStopDeliversWhatWasAcknowledged(t *testing.T) {
	eachMode(t, []Mode{ModeWrite, ModeSend}, func(t *testing.T, mode Mode) {
		const size = 64
		for round := range uint64(4) {
			if testing.Short() && round != 1 {
				continue
			}
			ctx := ringtest.Context(t)
			s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: size, Blocks: 300}, Config{Mode: mode, PacketSize: size, Depth: 32})
			out := s.dial(hello{mode: mode})
			data := ringtest.Data(1, 250*size)
			for block := range slices.Chunk(data, size) {
				if out.completed > 3*round {
					s.stop()
				}
				if sendOne(ctx, out, mode, block) != nil {
					break
				}
			}
			s.stop()
			s.wait()
			_, got := s.read()
			if acknowledged := int(out.completed); len(got) < acknowledged*size {
				t.Errorf("%d were acknowledged, and %d delivered", acknowledged, len(got)/size)
			}
			ringtest.Equal(t, got, data[:len(got)])
		}
	})
}

func sendOne(ctx context.Context, out *queueOutlet, mode Mode, data []byte) error {
	err := out.await(ctx, func() bool { return out.hasBuffer() && (len(out.grants) > 0 || out.limit > uint32(out.posted)) })
	if err != nil {
		return err
	}
	request := work.Send{Op: work.OpSend}
	if mode == ModeWrite {
		request = work.Send{Op: work.OpWriteImm, Imm: uint32(len(data)), Remote: out.grants[0]}
		out.grants = out.grants[1:]
	}
	if err := out.queue(request, copy(out.current(), data)); err != nil {
		return err
	}
	return out.await(ctx, out.drained)
}

// A static queue pair is halted when its sender falls silent, and must then work again.
func TestStaticSenderGoesOnAfterSilence(t *testing.T) {
	a, _ := testenv.Devices()
	device := check.Must(uverbs.Open(a.Name))
	ringtest.CloseLater(t, device)
	pd := check.Must(device.AllocPD())
	l := check.Must(newLink(pd, nil, linkShape{mode: ModeSend, sendDepth: 1}))
	local, buffer := l.data.Endpoint(check.Must(device.Choose(uverbs.Selector{Source: a.IPv4}))), check.Must(pd.Alloc(DefaultPacketSize, 0))
	s := newStation(t, onDeviceB(), small, Config{
		Mode: ModeSend, Sequence: numbered, IdleTimeout: tick, Header: ringtest.Header(t, fixedStart), Static: &Peer{Addr: a.IPv4, QPN: local.QPN, PSN: local.PSN},
	})
	e := s.Endpoint()
	for _, number := range []uint64{0, 70} {
		check.OK(t, l.data.Connect(local, uverbs.Endpoint{GID: e.GID, QPN: e.QPN, PSN: e.PSN, MTU: e.MTU}, uverbs.ConnectConfig{}))
		copy(buffer.Bytes(), packet(number))
		check.Must(l.data.PostSend([]work.Send{{Op: work.OpSend, Local: []work.Local{buffer.Local(0, DefaultPacketSize)}}}))
		header, got := s.read()
		ringtest.Equal(t, got, packet(number))
		if offset := check.Must(header.Int("OBS_OFFSET")); offset != int64(number)*DefaultPacketSize {
			t.Errorf("packet %d is at %d", number, offset)
		}
		check.OK(t, l.data.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	}
}
