package multiqp

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// small makes a stream of a few hundred KiB go round the rings many times.
var small = Config{ChunkSize: 4096, Window: 64 << 10}

func TestStreamsOfEverySizeBothWaysAtOnce(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := connect(t, small, Config{Depth: 3}) // the smaller of each setting counts
	payload := small.ChunkSize - wire.ChunkHeader
	var both sync.WaitGroup
	for _, way := range [][2]*Conn{{client, server}, {server, client}} {
		both.Go(func() {
			for _, size := range []int{0, 1, payload - 1, payload, payload + 1, 16 * payload, 200_001} {
				mustMove(t, way[0], way[1], &stream{size: size})
			}
		})
	}
	both.Wait()

	var text strings.Builder
	sent := background(func() error {
		defer client.Close()
		_, err := client.Send(t.Context(), iotest.DataErrReader(iotest.OneByteReader(strings.NewReader("byte by byte"))))
		return err
	})
	if n, err := server.Receive(t.Context(), &text); err != nil || n != 12 || text.String() != "byte by byte" || sent() != nil {
		t.Errorf("got %d, %q, %v, %v", n, text.String(), err, sent())
	}
	if _, err := server.Receive(t.Context(), &text); err != io.EOF { //nolint:errorlint // it must not be wrapped
		t.Errorf("after the peer's Close, got %v", err)
	}
	if _, err := client.Send(t.Context(), &stream{}); !errors.Is(err, net.ErrClosed) {
		t.Errorf("after Close, got %v", err)
	}
}

func TestEveryQPHasItsShareAndItsFlowLabel(t *testing.T) {
	for _, test := range []struct{ qps, want, entries int }{{0, 4, 256}, {1, 1, 256}, {16, 16, 512}} {
		config := small
		config.QPs = test.qps
		client, server := connect(t, config, config)
		mustMove(t, client, server, &stream{size: 200_000})
		labels := map[uint32]bool{}
		for i, stats := range client.Stats().QPs {
			qp := client.group.qps[i]
			attr, err := qp.Query()
			check.OK(t, err)
			labels[attr.Path.FlowLabel] = true
			if attr.Path.FlowLabel != stats.FlowLabel || stats.FlowLabel == 0 {
				t.Errorf("QP %d has flow label %d, and its stats say %d", i, attr.Path.FlowLabel, stats.FlowLabel)
			}
			if stats.BytesSent == 0 || stats.BytesSent != server.Stats().QPs[i].BytesReceived {
				t.Errorf("QP %d sent %d bytes, and %d came", i, stats.BytesSent, server.Stats().QPs[i].BytesReceived)
			}
			if c := qp.Config(); c.SendCQ != client.group.cq || c.RecvCQ != c.SendCQ || c.SendDepth != 16 || c.RecvDepth != 16 {
				t.Errorf("QP %d has %+v", i, c)
			}
		}
		if len(labels) != test.want || client.group.config.CQEntries != test.entries || client.group.cq.Capacity() < test.entries {
			t.Errorf("%d QPs have %d flow labels and a CQ of %d", test.want, len(labels), client.group.cq.Capacity())
		}
	}
}

func TestAStalledReceiverCausesNoRNR(t *testing.T) {
	a, _ := testenv.Devices()
	before := a.Counter(t, "rcvd_rnr_err")
	config := Config{QPs: 2, Depth: 1, ChunkSize: 1024, Window: 32 << 10}
	client, server := connect(t, config, config)
	sink := &stream{size: 100_000, hook: func(offset int) error {
		if offset == 0 {
			check.Eventually(t, "a full window", func() bool {
				qps := server.Stats().QPs
				return qps[0].BytesReceived+qps[1].BytesReceived == 32*(1024-wire.ChunkHeader)
			})
		}
		return nil
	}}
	sendErr, receiveErr := move(t.Context(), client, server, &stream{size: sink.size}, sink)
	check.OK(t, errors.Join(sendErr, receiveErr))
	if after := a.Counter(t, "rcvd_rnr_err"); after != before || sink.offset != sink.size {
		t.Errorf("%d RNRs, and %d bytes", after-before, sink.offset)
	}
}

// once returns a hook that calls f when the stream has come to an offset.
func once(at int, f func() error) func(int) error {
	return func(offset int) error {
		if offset < at || f == nil {
			return nil
		}
		defer func() { f = nil }()
		return f()
	}
}

func TestBothEndsHearOfAFailure(t *testing.T) {
	const size, middle = 600_000, 100_000
	type parts struct {
		client, server *Conn
		cancel         context.CancelFunc
	}
	for name, test := range map[string]struct {
		atSource, atSink   func(parts) error
		sendErr, recvError string
	}{
		"the source fails": {atSource: func(parts) error { return errors.New("bad sector") }, sendErr: "bad sector", recvError: "bad sector"},
		"the sink fails":   {atSink: func(parts) error { return errors.New("disk full") }, sendErr: "disk full", recvError: "disk full"},
		"the sender closes": {
			atSource: func(p parts) error { return p.client.Close() }, sendErr: "use of closed", recvError: "unexpected EOF",
		},
		"the receiver closes": {
			atSink: func(p parts) error { return p.server.Close() }, sendErr: "the peer closed", recvError: "use of closed",
		},
		"the context ends": {atSource: func(p parts) error { p.cancel(); return nil }, sendErr: "canceled", recvError: "canceled"},
		"memory is corrupted": {sendErr: "checksum is wrong", recvError: "checksum is wrong", atSink: func(p parts) error {
			next := p.server.slot(p.server.state.Delivered + 1)
			err := p.server.await(func() bool { return p.server.arrived[next].present })
			p.server.in[next*p.server.chunk+100]++
			return err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			config := small
			config.QPs = 2
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			p := parts{cancel: cancel}
			p.client, p.server = connect(t, config, config)
			hooked := func(f func(parts) error) *stream {
				if f == nil {
					return &stream{size: size}
				}
				return &stream{size: size, hook: once(middle, func() error { return f(p) })}
			}
			sendErr, receiveErr := move(ctx, p.client, p.server, hooked(test.atSource), hooked(test.atSink))
			check.Says(t, sendErr, test.sendErr)
			check.Says(t, receiveErr, test.recvError)
		})
	}
}

func TestAStreamAbandonedBeforeReceiveIsNoCleanEnd(t *testing.T) {
	client, server := connect(t, small, small)
	sent := background(func() error {
		_, err := client.Send(t.Context(), &stream{size: 100})
		return err
	})
	check.OK(t, server.await(func() bool { return server.arrived[0].present }))
	check.OK(t, client.Close())
	check.Says(t, sent(), "use of closed")
	check.Says(t, server.await(func() bool { return false }), "the peer closed")
	if _, err := server.Receive(t.Context(), io.Discard); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %v", err)
	}
}

func TestABuggyPeerEndsTheConn(t *testing.T) {
	write := func(c *Conn, sequence uint32, length int) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		_, err := c.group.qps[0].PostSend([]work.Send{{
			Op: work.OpWriteImm, Imm: sequence, Local: []work.Local{c.outRegion.Slice(0, length)}, Remote: c.peerIn,
		}})
		return err
	}
	for name, misbehave := range map[string]func(*Conn) error{
		"delivers what was never sent": func(c *Conn) error { return c.group.write((&wire.Report{Delivered: 1}).Append(nil)...) },
		"receives what was never sent": func(c *Conn) error {
			return c.group.write((&wire.Report{Lanes: [MaxQPs]wire.Lane{{Received: 1}}}).Append(nil)...)
		},
		"writes past the window": func(c *Conn) error { return write(c, 16, 100) },
		"writes too much":        func(c *Conn) error { return write(c, 15, 4097) },
	} {
		t.Run(name, func(t *testing.T) {
			config := small
			config.QPs = 1
			client, server := connect(t, config, config)
			check.OK(t, misbehave(client))
			_, err := server.Receive(t.Context(), io.Discard)
			check.Says(t, err, "broke the protocol")
		})
	}
}
