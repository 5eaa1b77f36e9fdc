package transfer

// Over TCP a chain is one call. Both ends copy its bytes, so package rpc never
// holds the user's memory.

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// tcpPaths is how many chains are in flight.
const tcpPaths = 4

type tcpLink struct {
	remote         *Remote
	chain          wire.Chain
	request, reply []byte
	clockRead      time.Time // when the owner was last asked for its clock
}

func dialTCP(p *path) (link, error) {
	if _, err := p.connectOwner(wire.ConnectRequest{}); err != nil {
		return nil, err
	}
	return &tcpLink{remote: p.remote, chain: wire.Chain{Path: p.id()}}, nil
}

func (*tcpLink) limits() chainLimits {
	return chainLimits{slices: wire.MaxChainSlices, bytes: wire.MaxChainBytes, chains: 1}
}

// post leaves the work to wait, since there is only one chain.
func (*tcpLink) post(*chain) error { return nil }

func (*tcpLink) close() error { return nil }

func (l *tcpLink) wait(inFlight []chain) (int, error) {
	c := &inFlight[0]
	l.chain.Slices = l.chain.Slices[:0]
	items := c.items()
	local := make([][]byte, len(items))
	for i, item := range items {
		offset, length := c.slice(i, &item)
		local[i] = item.Local.mem[item.LocalOffset+offset:][:length]
		slice := wire.Slice{Part: uint32(item.Part), Offset: uint64(item.RemoteOffset + offset), Length: uint32(length)}
		l.chain.Slices = append(l.chain.Slices, slice)
	}

	move := l.read
	if c.batch.Op == Write {
		move = l.write
	}
	if err := move(local, c.bytes); err != nil {
		return 0, err
	}
	return 1, nil
}

func (l *tcpLink) write(local [][]byte, size int) error {
	if err := l.renewDeadline(); err != nil {
		return err
	}
	l.request = l.chain.Append(l.request[:0])
	start := len(l.request)
	l.request = slices.Grow(l.request, size)[:start+size]
	if err := gather(l.request[start:], local); err != nil {
		return err
	}
	return l.call(wire.WriteMethod)
}

// renewDeadline keeps the deadline of writes at most Config.Timeout ahead. A
// write can wait in the socket of a paused owner for any time. Its batch fails
// only after Timeout of trying to fence it, and by then the owner refuses it.
func (l *tcpLink) renewDeadline() error {
	timeout := l.remote.engine.config.Timeout
	if time.Since(l.clockRead) < timeout/4 {
		return nil
	}
	l.clockRead = time.Now()
	return l.attempt(func(ctx context.Context, client *rpc.Client) error {
		hello, err := wire.Hello.Call(ctx, client, nil)
		if err == nil {
			l.chain.Deadline = hello.Clock + timeout
		}
		return err
	})
}

func (l *tcpLink) read(local [][]byte, size int) error {
	l.request = l.chain.Append(l.request[:0])
	if err := l.call(wire.ReadMethod); err != nil {
		return err
	}
	if len(l.reply) != size {
		return fmt.Errorf("the owner sent %d bytes for a read of %d", len(l.reply), size)
	}
	return scatter(local, l.reply)
}

func (l *tcpLink) call(method string) error {
	return l.attempt(func(ctx context.Context, client *rpc.Client) (err error) {
		l.reply, err = client.Call(ctx, method, l.request, l.reply)
		return err
	})
}

// attempt never repeats a call: a write that went unanswered may still land,
// until its path is fenced.
func (l *tcpLink) attempt(call callFunc) error {
	r := l.remote
	ctx, cancel := context.WithTimeout(r.ctx, r.engine.config.Timeout/2)
	defer cancel()
	_, err := r.control.attempt(ctx, call)
	switch {
	case isFinal(err):
		r.fail(err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		// Callers must not take this for the end of their own context.
		return errors.New(err.Error())
	}
	return err
}

func (s *server) read(_ context.Context, request *rpc.Request) (reply []byte, err error) {
	chain, _, err := wire.ParseChain(request.Payload)
	if err != nil {
		return nil, err
	}
	reply = request.ReplyBuffer(chain.Size())
	if err := s.useSlices(&chain, RemoteRead, func(memory [][]byte) error { return gather(reply, memory) }); err != nil {
		return nil, err
	}
	return reply, nil
}

func (s *server) write(_ context.Context, request *rpc.Request) ([]byte, error) {
	chain, data, err := wire.ParseChain(request.Payload)
	if err != nil {
		return nil, err
	}
	if len(data) != chain.Size() {
		return nil, rpc.Errorf(rpc.InvalidArgument, "a write of %d bytes came with %d", chain.Size(), len(data))
	}
	return nil, s.useSlices(&chain, RemoteWrite, func(memory [][]byte) error {
		if time.Since(s.began) >= chain.Deadline {
			return rpc.Errorf(rpc.Aborted, "the write came so late that its holder may have given it up")
		}
		return scatter(memory, data)
	})
}

// useSlices makes the checks that a card would, and calls use with the memory of
// each slice. A fence or a Revoke waits for it.
func (s *server) useSlices(chain *wire.Chain, access Access, use func(memory [][]byte) error) error {
	return s.inSession(chain.Path.Holder, func(session *session) error {
		t := session.ticket
		end, err := session.endOf(chain.Path)
		if err != nil {
			return err
		}
		memory, err := t.memoryOf(chain.Slices, access)
		if err != nil {
			return err
		}
		return t.useMemory(func() error {
			end.Lock()
			defer end.Unlock()
			if end.reply == nil || end.generation != chain.Path.Generation {
				return errRefusedFenced
			}
			return use(memory)
		})
	})
}

func (t *Ticket) memoryOf(list []wire.Slice, access Access) ([][]byte, error) {
	if t.access&access == 0 {
		return nil, rpc.Errorf(rpc.PermissionDenied, "the ticket allows only %v", t.access)
	}
	memory := make([][]byte, len(list))
	for i, slice := range list {
		offset, length := int(slice.Offset), int(slice.Length)
		if int(slice.Part) >= len(t.parts) || !within(offset, length, t.parts[slice.Part].length) {
			return nil, rpc.Errorf(rpc.OutOfRange, "slice %d is out of bounds", i)
		}
		memory[i] = t.parts[slice.Part].bytes()[offset:][:length]
	}
	return memory, nil
}

func gather(into []byte, from [][]byte) error {
	return catchFault(func() {
		for _, slice := range from {
			into = into[copy(into, slice):]
		}
	})
}

func scatter(into [][]byte, from []byte) error {
	return catchFault(func() {
		for _, slice := range into {
			from = from[copy(slice, from):]
		}
	})
}

// catchFault makes memory that is read-only or no longer mapped an error, as it
// is with RDMA, rather than a crash that a holder could cause.
func catchFault(move func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errors.New("a region's memory is not all mapped, or is read-only and was to be written")
		}
	}()
	move()
	return nil
}
