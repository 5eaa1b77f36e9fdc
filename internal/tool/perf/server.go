package perf

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Serve is the target of one measurement of verb by the client of conn, whose
// summary it returns. With a tos of 0 it answers in the client's class.
func Serve(ctx context.Context, conn *net.TCPConn, selector uverbs.Selector, verb Verb, tos uint8) (summary Summary, err error) {
	err = withEnd(ctx, conn, selector, func(e *end) error {
		if err := e.accept(ctx, verb, tos); err != nil {
			return err
		}
		if summary, err = e.serve(ctx); err != nil {
			return err
		}
		if err := e.checkMemory(summary.Iters); err != nil {
			return err
		}
		return e.writeMessage(ctx, message{})
	})
	return summary, err
}

// targetAccess grants the client its verb and nothing else.
var targetAccess = map[Verb]uverbs.Access{Write: uverbs.RemoteWrite, Read: uverbs.RemoteRead, Atomic: uverbs.RemoteAtomic}

func (e *end) accept(ctx context.Context, verb Verb, tos uint8) error {
	client, err := e.readMessage(ctx, talkTimeout)
	if err = cmp.Or(err, client.Plan.Check()); err != nil {
		return err
	}
	e.plan = client.Plan
	if e.plan.Verb != verb {
		return fmt.Errorf("the client runs perf %s, and the server perf %s", e.plan.Verb, verb)
	}
	e.plan.TOS = cmp.Or(tos, e.plan.TOS)
	config := uverbs.QPConfig{SendDepth: -1, RecvDepth: -1}
	if verb == Send { // well ahead of the client, so that it seldom meets RNR
		config.RecvDepth = min(max(4*e.plan.Depth, 512), maxInFlight/e.plan.QPs)
	}
	if err := e.create(uverbs.LocalWrite|targetAccess[verb], 0, config); err != nil {
		return err
	}
	if verb == Read {
		e.fill()
	}
	if err := e.connect(client.Endpoints); err != nil {
		return err
	}
	for qp := range e.qps {
		for range config.RecvDepth {
			if err := e.receive(uint64(qp)); err != nil {
				return err
			}
		}
	}
	return e.writeMessage(ctx, message{Endpoints: e.endpoints(), Memory: e.mr.Remote(0, e.plan.Size)})
}

func (e *end) receive(qp uint64) error {
	_, err := e.qps[qp].PostRecv([]work.Recv{{ID: qp, Local: []work.Local{e.mr.Local(0, e.plan.Size)}}})
	return err
}

// serve waits for the client's summary. Only sends need any work meanwhile.
func (e *end) serve(ctx context.Context) (Summary, error) {
	if e.plan.Verb == Send {
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		done := make(chan struct{})
		go func() {
			cancel(e.keepReceiving(ctx))
			close(done)
		}()
		defer func() {
			cancel(nil)
			<-done
		}()
	}
	client, err := e.readMessage(ctx, 0)
	return client.Summary, err
}

func (e *end) keepReceiving(ctx context.Context) error {
	var completions [32]work.Completion
	for {
		n, err := e.cq.Wait(ctx, completions[:])
		for i := 0; i < n && err == nil; i++ {
			if err = e.checkCompletion(&completions[i]); err == nil {
				err = e.receive(completions[i].ID)
			}
		}
		if err != nil {
			return err
		}
	}
}

func (e *end) checkMemory(iters int) error {
	switch e.plan.Verb {
	case Send, Write:
		return e.verify()
	case Atomic:
		if sum := binary.NativeEndian.Uint64(e.mr.Bytes()); sum != uint64(iters) {
			return fmt.Errorf("%d additions of 1 came to %d", iters, sum)
		}
	}
	return nil
}
