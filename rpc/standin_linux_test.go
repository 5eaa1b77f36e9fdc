package rpc_test

// The RDMA link on the mlx5 stand-in, for measuring the processor's time. That
// card has no connection manager, so one client and one server are joined by hand.

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/link/rdma"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A standIn is a [link.Network].
type standIn struct {
	card     *mlx5test.Card
	cardTime atomic.Int64
	device   *uverbs.Context
	dials    chan *standInEnd
}

func newStandIn(tb testing.TB) (*standIn, suite.Transport) {
	n := &standIn{card: mlx5test.Attach(tb, mlx5test.Config{Stepped: true}), dials: make(chan *standInEnd)}
	n.device = check.Must(uverbs.Open(n.card.Name))
	tb.Cleanup(func() { check.OK(tb, n.device.Close()) })
	rpc.AddNetwork(tb, "standin", n)
	return n, suite.Transport{URL: func(testing.TB) string { return "standin://card" }}
}

func (n *standIn) NewDialer(_ string, settings link.Settings, counters *link.Counters) (link.Dialer, error) {
	return &standInEnd{standIn: n, settings: settings, counters: counters, accepted: make(chan struct{})}, nil
}

func (n *standIn) NewHost(settings link.Settings, counters *link.Counters) link.Host {
	return standInListener{&standInEnd{standIn: n, settings: settings, counters: counters}}
}

// A standInEnd is a [link.Dialer] or a [link.Request], and its [rdma.Connection].
type standInEnd struct {
	*standIn
	settings link.Settings
	counters *link.Counters
	qp       *uverbs.QP
	hello    wire.Hello
	peer     *standInEnd
	accepted chan struct{}
}

func (e *standInEnd) Dial(_ context.Context, hello wire.Hello) (link.Link, wire.Hello, error) {
	e.hello = hello
	l, agree, err := rdma.Open(e, e.settings, true, &e.hello, e.counters)
	if err != nil {
		return nil, hello, err
	}
	e.dials <- e
	<-e.accepted
	agree(e.peer.hello)
	return steppingLink{l, e.standIn}, e.peer.hello, nil
}

func (e *standInEnd) Accept(_ context.Context, hello wire.Hello) (link.Link, error) {
	defer close(e.peer.accepted)
	e.hello = hello
	l, agree, err := rdma.Open(e, e.settings, false, &e.hello, e.counters)
	if err != nil {
		return nil, err
	}
	agree(e.peer.hello)
	address := check.Must(e.device.Choose(uverbs.Selector{}))
	server, client := e.qp.Endpoint(address), e.peer.qp.Endpoint(address)
	err = cmp.Or(e.qp.Connect(server, client, uverbs.ConnectConfig{}), e.peer.qp.Connect(client, server, uverbs.ConnectConfig{}))
	return steppingLink{l, e.standIn}, err
}

func (e *standInEnd) Attach(qp *uverbs.QP) error {
	e.qp = qp
	return nil
}

func (e *standInEnd) Hello(context.Context) (wire.Hello, error) { return e.peer.hello, nil }
func (e *standInEnd) Context() *uverbs.Context                  { return e.device }
func (e *standInEnd) Hold() io.Closer                           { return e }
func (e *standInEnd) Peer() string                              { return e.card.Name }
func (*standInEnd) Refuse(reason string)                        { panic(reason) }
func (*standInEnd) PoolBytes() (metadata, data int)             { return 0, 0 }
func (*standInEnd) LocalAddr() netip.AddrPort                   { return netip.AddrPort{} }
func (*standInEnd) RemoteAddr() netip.AddrPort                  { return netip.AddrPort{} }
func (*standInEnd) MTU() uverbs.MTU                             { return 1024 }
func (*standInEnd) TOS() uint8                                  { return 0 }
func (*standInEnd) AfterEnd(func())                             {}
func (*standInEnd) Err() error                                  { return nil }
func (*standInEnd) Close() error                                { return nil }

// A standInListener is a [link.Host] and its [link.Listener].
type standInListener struct{ *standInEnd }

func (l standInListener) Listen(context.Context, string) (link.Listener, error) { return l, nil }
func (l standInListener) Address() string                                       { return l.card.Name }

func (l standInListener) Accept(ctx context.Context) (link.Request, error) {
	select {
	case l.peer = <-l.dials:
		l.peer.peer = l.standInEnd
		return l.standInEnd, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// A steppingLink lets the card work after each write.
type steppingLink struct {
	link.Link
	network *standIn
}

func (l steppingLink) Write(first, second []byte) (int, error) {
	n, err := l.Link.Write(first, second)
	if n > 0 {
		l.network.cardTime.Add(int64(l.network.card.Step()))
	}
	return n, err
}

// BenchmarkWholeCall measures the processor's time for a call over RDMA, in
// client and server together, without the card's. Run it with -cpu 1.
func BenchmarkWholeCall(b *testing.B) {
	const size = 64
	for _, form := range forms {
		for _, depth := range []int{1, 32} {
			b.Run(fmt.Sprintf("%s/depth=%d", form[0], depth), func(b *testing.B) {
				network, transport := newStandIn(b)
				_, c := transport.Pair(b, rpc.Config{})
				network.cardTime.Store(0)
				pipeline(b, c, form[1], size, min(depth, b.N))
				own := b.Elapsed() - time.Duration(network.cardTime.Load())
				b.ReportMetric(float64(own)/float64(b.N), "ns/call")
			})
		}
	}
	libmlx5 := mlx5test.BuildOracle(b, "../internal/provider/mlx5/testdata/oracle")
	b.Run("libmlx5", func(b *testing.B) { libmlx5.Benchmark(b, libmlx5.Program("call"), wire.HeaderSize+size) })
}
