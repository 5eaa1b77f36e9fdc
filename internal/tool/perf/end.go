package perf

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/sideband"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	version      = 1
	talkTimeout  = 30 * time.Second
	maxTalkBytes = 1 << 20
	// latencySpin keeps a client from paying for sleep, which it is not measuring.
	latencySpin = 100 * time.Millisecond
)

// message is a line of JSON on the TCP connection. The client sends its plan
// and endpoints, and the server its endpoints and memory. After the run the
// client sends its summary, and the server an empty message if the data was
// right. Either may send an error instead.
type message struct {
	Version   int               `json:"goverbs_perf"`
	Error     string            `json:"error,omitempty"`
	Plan      Plan              `json:"plan,omitzero"`
	Endpoints []uverbs.Endpoint `json:"endpoints,omitempty"`
	Memory    work.Remote       `json:"memory,omitzero"`
	Summary   Summary           `json:"summary,omitzero"`
}

// end is what the client and the server have in common.
type end struct {
	conn    *net.TCPConn
	decoder *json.Decoder
	plan    Plan
	address uverbs.Address
	device  *uverbs.Context
	cq      *uverbs.CQ
	mr      *uverbs.MR
	qps     []*uverbs.QP
	peer    uverbs.Endpoint
}

// withEnd runs one side, and tells the peer if that fails.
func withEnd(ctx context.Context, conn *net.TCPConn, selector uverbs.Selector, run func(*end) error) (err error) {
	e := &end{conn: conn, decoder: json.NewDecoder(io.LimitReader(conn, maxTalkBytes))}
	if e.device, e.address, err = sideband.Open(conn, selector); err == nil {
		defer e.device.Close()
		err = run(e)
	}
	if err != nil {
		_ = e.writeMessage(context.WithoutCancel(ctx), message{Error: err.Error()}) // the peer may be the cause
	}
	return err
}

func (e *end) writeMessage(ctx context.Context, m message) error {
	m.Version = version
	return sideband.Talk(ctx, e.conn, talkTimeout, func() error { return json.NewEncoder(e.conn).Encode(m) })
}

func (e *end) readMessage(ctx context.Context, timeout time.Duration) (m message, err error) {
	var syntax *json.SyntaxError
	var shape *json.UnmarshalTypeError
	switch err = sideband.Talk(ctx, e.conn, timeout, func() error { return e.decoder.Decode(&m) }); {
	case errors.As(err, &syntax), errors.As(err, &shape), err == nil && m.Version != version:
		return m, fmt.Errorf("the peer is no rpctool perf of protocol version %d", version)
	case err == nil && m.Error != "":
		return m, fmt.Errorf("the peer failed: %s", m.Error)
	}
	return m, err
}

// create makes the memory and the queue pairs, of which one queue is used.
func (e *end) create(access uverbs.Access, spin time.Duration, config uverbs.QPConfig) error {
	pd, err := e.device.AllocPD()
	if err != nil {
		return err
	}
	if e.mr, err = pd.Alloc(e.plan.Size, access); err != nil {
		return err
	}
	entries := e.plan.QPs * max(config.SendDepth, config.RecvDepth, 1)
	if e.cq, err = e.device.CreateCQ(uverbs.CQConfig{Entries: entries, Spin: spin}); err != nil {
		return err
	}
	config.SendCQ = e.cq
	for range e.plan.QPs {
		qp, err := pd.CreateQP(config)
		if err != nil {
			return err
		}
		e.qps = append(e.qps, qp)
	}
	return nil
}

func (e *end) endpoints() (endpoints []uverbs.Endpoint) {
	for _, qp := range e.qps {
		endpoints = append(endpoints, qp.Endpoint(e.address))
	}
	return endpoints
}

func (e *end) connect(peers []uverbs.Endpoint) error {
	if len(peers) != len(e.qps) {
		return fmt.Errorf("the peer has %d QPs, and the plan %d", len(peers), len(e.qps))
	}
	e.peer = peers[0]
	for i, qp := range e.qps {
		// Deep queues of large messages can take long to be acknowledged.
		if err := qp.Connect(qp.Endpoint(e.address), peers[i], uverbs.ConnectConfig{Timeout: 250 * time.Millisecond, TrafficClass: e.plan.TOS}); err != nil {
			return err
		}
	}
	return nil
}

// checkCompletion explains a failed operation.
func (e *end) checkCompletion(completion *work.Completion) error {
	if completion.Status == work.Success {
		return nil
	}
	return sideband.OnPath(e.address, e.peer, fmt.Errorf("a %s of %d bytes failed: %w", e.plan.Verb, e.plan.Size, completion.Status))
}

// pattern is the data that every message carries.
func pattern() io.Reader { return rand.NewChaCha8([32]byte{}) }

func (e *end) fill() { _, _ = pattern().Read(e.mr.Bytes()) } // it never fails

func (e *end) verify() error {
	source, want := pattern(), make([]byte, 64<<10)
	for rest := e.mr.Bytes(); len(rest) > 0; {
		n, _ := source.Read(want[:min(len(want), len(rest))])
		if !bytes.Equal(rest[:n], want[:n]) {
			return errors.New("the data that arrived differs from what was sent")
		}
		rest = rest[n:]
	}
	return nil
}
