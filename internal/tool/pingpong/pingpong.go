// Package pingpong is either end of ibv_rc_pingpong, ibv_uc_pingpong and
// ibv_ud_pingpong.
package pingpong

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/sideband"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const qkey = 0x11111111

// Config holds the settings of one end. The protocol negotiates none, so Type,
// Size, Iters and MTU must be the same at the other.
type Config struct {
	Device      uverbs.Selector
	Type        uverbs.QPType
	Size, Iters int
	RecvDepth   int
	MTU         uverbs.MTU
	SL, TOS     uint8
	// Events sleeps for each completion, where the default is to spin.
	Events bool
	// Timeout is how long the peer may be silent.
	Timeout time.Duration
}

// Result is what one end measured.
type Result struct {
	Local   uverbs.Address
	Peer    uverbs.Endpoint
	Elapsed time.Duration
	// RoundTrips has the times from one received message to the next.
	RoundTrips timing.Histogram
}

// end is the client or the server.
type end struct {
	Config
	Result
	client bool
	device *uverbs.Context
	cq     *uverbs.CQ
	qp     *uverbs.QP
	send   []work.Send // of one request
	recvs  []work.Recv // RecvDepth times the same
}

// Run makes all the round trips with the peer of conn. The client sends first.
func Run(ctx context.Context, conn *net.TCPConn, client bool, config Config) (*Result, error) {
	e := &end{Config: config, client: client}
	var err error
	if e.device, e.Local, err = sideband.Open(conn, config.Device); err != nil {
		return nil, err
	}
	defer e.device.Close()
	if err := e.create(); err != nil {
		return nil, err
	}
	if err := sideband.Talk(ctx, conn, config.Timeout, func() error { return e.handshake(conn) }); err != nil {
		return nil, err
	}
	if err := e.roundTrips(ctx); err != nil {
		return nil, sideband.OnPath(e.Local, e.Peer, err)
	}
	return &e.Result, nil
}

func (e *end) create() error {
	header := 0
	if e.Type == uverbs.UD {
		header = work.GRHSize
		if e.Size > int(e.Local.MTU) {
			return fmt.Errorf("a datagram of %d bytes exceeds the MTU of %s, which is %d", e.Size, e.Local.Device, e.Local.MTU)
		}
	} else if e.MTU > e.Local.MTU {
		return fmt.Errorf("an MTU of %d exceeds that of %s, which is %d", e.MTU, e.Local.Device, e.Local.MTU)
	}
	if attr := e.device.Attr(); e.RecvDepth > min(attr.MaxQPDepth, attr.MaxCQEntries-1) {
		return fmt.Errorf("a receive depth of %d exceeds that of %s, which is %d",
			e.RecvDepth, e.Local.Device, min(attr.MaxQPDepth, attr.MaxCQEntries-1))
	}
	pd, err := e.device.AllocPD()
	if err != nil {
		return err
	}
	mr, err := pd.Alloc(max(header+e.Size, 1), uverbs.LocalWrite)
	if err != nil {
		return err
	}
	cqConfig := uverbs.CQConfig{Entries: e.RecvDepth + 1, Spin: spinTime}
	if e.Events {
		cqConfig.Spin = -1
	}
	if e.cq, err = e.device.CreateCQ(cqConfig); err != nil {
		return err
	}
	if e.qp, err = pd.CreateQP(uverbs.QPConfig{Type: e.Type, SendCQ: e.cq, SendDepth: 1, RecvDepth: e.RecvDepth}); err != nil {
		return err
	}
	e.send = []work.Send{{Op: work.OpSend, Flags: work.Signaled, Local: []work.Local{mr.Local(header, e.Size)}}}
	if e.Size <= e.qp.Config().InlineSize { // as the C programs do
		e.send[0].Local, e.send[0].Inline = nil, make([]byte, e.Size)
	}
	whole := []work.Local{mr.Local(0, header+e.Size)}
	for range e.RecvDepth {
		e.recvs = append(e.recvs, work.Recv{Local: whole})
	}
	return nil
}

// handshake exchanges endpoints. The server answers only once it can receive.
func (e *end) handshake(conn net.Conn) error {
	port, err := e.device.Port(e.Local.Port)
	if err != nil {
		return err
	}
	local := e.qp.Endpoint(e.Local)
	local.MTU = e.MTU
	advertised := local
	if !port.Ethernet && e.Device.GIDIndex == nil {
		advertised.GID = uverbs.GID{} // or a C peer would want a routing header
	}
	if e.client {
		if _, err := conn.Write(formatEndpoint(advertised)); err != nil {
			return err
		}
	}
	text := make([]byte, endpointSize)
	if _, err := io.ReadFull(conn, text); err != nil {
		return err
	}
	if e.Peer, err = parseEndpoint(text); err != nil {
		return err
	}
	if err := e.connect(local); err != nil {
		return err
	}
	if e.client {
		_, err = io.WriteString(conn, clientDone)
		return err
	}
	if _, err := conn.Write(formatEndpoint(advertised)); err != nil {
		return err
	}
	_, err = io.ReadFull(conn, text[:len(clientDone)])
	return err
}

func (e *end) connect(local uverbs.Endpoint) error {
	// Endless retries are the C programs'; Timeout ends them here.
	if err := e.qp.Connect(local, e.Peer, uverbs.ConnectConfig{Access: uverbs.LocalWrite, QKey: qkey, SL: e.SL, TrafficClass: e.TOS, Retries: 7}); err != nil {
		return err
	}
	if e.Type == uverbs.UD {
		path, err := e.device.PathTo(local, e.Peer)
		path.SL, path.TrafficClass = e.SL, e.TOS
		ah, ahErr := e.qp.PD().CreateAH(path)
		if err := cmp.Or(err, ahErr); err != nil {
			return err
		}
		e.send[0].Dest = ah.Dest(e.Peer.QPN, qkey)
	}
	_, err := e.qp.PostRecv(e.recvs)
	return err
}
