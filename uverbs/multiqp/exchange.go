package multiqp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// MessageSize is the size of each message of the fixed exchange. Shorter ones
// are padded with zeros.
const MessageSize = 4096

// Exchange is the client of the fixed exchange with the server at a TCP address.
// It sends what request returns for each queue pair, and returns the answers.
// The exchange agrees on no MTU, so both ports must have the same.
func Exchange(ctx context.Context, address string, config Config, request func(qp int) []byte) (answers [][]byte, err error) {
	g, err := dial(ctx, address, config)
	if err != nil {
		return nil, failure("exchange", err)
	}
	err = runExchange(ctx, g, func() error { return wire.ReadReady(g.tcp) }, func(ctx context.Context, x *exchange) error {
		if err := x.send(request); err != nil {
			return err
		}
		err := x.await(ctx, 2*len(x.qps))
		answers = x.received
		return err
	})
	if err != nil {
		return nil, failure("exchange", err)
	}
	return answers, nil
}

// Answer is the server of the fixed exchange with the next client. Once all of
// its requests are in, it sends what answer returns for each.
func (l *Listener) Answer(ctx context.Context, answer func(qp int, request []byte) []byte) error {
	g, err := l.accept(ctx)
	if err != nil {
		return failure("answer", err)
	}
	return failure("answer", runExchange(ctx, g, func() error { return g.write(wire.Ready) }, func(ctx context.Context, x *exchange) error {
		if err := x.await(ctx, len(x.qps)); err != nil {
			return err
		}
		if err := x.send(func(qp int) []byte { return answer(qp, x.received[qp]) }); err != nil {
			return err
		}
		return x.await(ctx, len(x.qps))
	}))
}

// exchange has a message of memory to receive into for each queue pair, and
// after those one to send from.
type exchange struct {
	*group
	memory   []byte
	mr       *uverbs.MR
	received [][]byte
}

// runExchange connects the queue pairs, calls ready and then transfer, and
// closes g.
func runExchange(ctx context.Context, g *group, ready func() error, transfer func(context.Context, *exchange) error) (err error) {
	defer func() { err = errors.Join(err, g.close()) }()
	x := &exchange{group: g, memory: make([]byte, 2*len(g.qps)*MessageSize), received: make([][]byte, len(g.qps))}
	err = budget.Essential(func() (err error) {
		x.mr, err = g.pd.Register(x.memory, uverbs.LocalWrite)
		return err
	})
	if err != nil {
		return err
	}
	if err := g.talk(ctx, func() error {
		if err := x.handshake(); err != nil {
			return err
		}
		return ready()
	}); err != nil {
		return err
	}
	if err := transfer(ctx, x); err != nil {
		return err
	}
	// The peer may yet need a lost acknowledgement again, so the queue pairs
	// stay until it has finished too. How it leaves no longer matters.
	_ = g.tcp.CloseWrite()
	_ = g.talk(ctx, func() error {
		_, err := io.Copy(io.Discard, g.tcp)
		return err
	})
	return nil
}

func (x *exchange) handshake() error {
	var ours []wire.QP
	for _, qp := range x.qps {
		ours = append(ours, wire.QP{QPN: qp.Number(), LID: x.address.LID, GID: x.address.GID})
	}
	if err := x.write(wire.AppendQPs(nil, ours)...); err != nil {
		return err
	}
	theirs, err := wire.ReadQPs(x.tcp, len(x.qps))
	if err != nil {
		return err
	}
	for i, qp := range x.qps {
		local := qp.Endpoint(x.address)
		local.PSN = 0
		x.peer = uverbs.Endpoint{QPN: theirs[i].QPN, LID: theirs[i].LID, GID: theirs[i].GID}
		if err := x.connect(qp, local, x.peer, uverbs.LocalWrite, x.flowLabel(i, 0)); err != nil {
			return err
		}
		if _, err := qp.PostRecv([]work.Recv{{ID: requestID(i, 0, i), Local: x.slot(i)}}); err != nil {
			return err
		}
	}
	return nil
}

func (x *exchange) slot(i int) []work.Local {
	return []work.Local{x.mr.Local(i*MessageSize, MessageSize)}
}

func (x *exchange) send(message func(qp int) []byte) error {
	for i, qp := range x.qps {
		slot, data := len(x.qps)+i, message(i)
		if len(data) > MessageSize {
			return fmt.Errorf("the message for QP %d has %d bytes, and the most is %d", i, len(data), MessageSize)
		}
		copy(x.memory[slot*MessageSize:], data)
		if _, err := qp.PostSend([]work.Send{{ID: requestID(i, 0, slot), Op: work.OpSend, Local: x.slot(slot)}}); err != nil {
			return err
		}
	}
	return nil
}

// await waits for count completions, and keeps the messages among them.
func (x *exchange) await(ctx context.Context, count int) error {
	const advice = "this exchange needs a route between the GIDs, and the same MTU at both ports and on the way"
	limited, cancel := context.WithTimeout(ctx, x.config.Timeout)
	defer cancel()
	for done := range count {
		var completion [1]work.Completion
		switch _, err := x.cq.Wait(limited, completion[:]); {
		case err == nil:
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case limited.Err() != nil:
			return x.onPath(fmt.Errorf("only %d of %d requests completed within %v (%s): %w", done, count, x.config.Timeout, advice, os.ErrDeadlineExceeded))
		default:
			return err
		}
		qp, _, slot := splitID(completion[0].ID)
		if status := completion[0].Status; status != work.Success {
			return x.onPath(fmt.Errorf("QP %d of %d: %w (%s)", qp, len(x.qps), status, advice))
		}
		if completion[0].Op == work.OpRecv {
			x.received[qp] = bytes.Clone(x.memory[slot*MessageSize:][:completion[0].Length])
		}
	}
	return nil
}
