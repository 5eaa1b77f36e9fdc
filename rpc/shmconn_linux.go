package rpc

import (
	"context"
	"errors"
	"hash/maphash"
	"sync"
	"time"

	"github.com/goverbs/goverbs/shmipc"
)

// A shmConn is the client's half of an shm:// connection. A call holds a slot
// until it has ended, or the server has heard that it was given up.
type shmConn struct {
	caller   *shmCaller
	segment  *shmipc.Segment
	id, base uint32
	info     ConnectionInfo

	permits chan struct{} // one in it for each slot in use
	retired chan struct{} // closed once it takes no more calls
	idle    chan struct{} // closed once it is retired, and no slot is in use

	wanted context.Context // ends when it is idle, or with the client
	unwant context.CancelFunc

	mu        sync.Mutex
	isRetired bool
	free      []shmLease
	slots     int
}

// A shmLease is a slot, and the number of its present call.
type shmLease struct {
	slot uint16
	seq  uint32
}

// attend holds the connection open, and frees it when either side has ended it.
func (c *shmConn) attend() {
	var how [1]byte
	_, err := c.segment.Call(c.wanted, c.base+shmAttendID, le.AppendUint32(nil, c.id), how[:])
	drained, unwanted := err == nil && how[0] == shmDrained, c.wanted.Err() != nil
	c.retire()
	if drained {
		<-c.wanted.Done()
	} else if unwanted {
		// The server can't see the end of a call that it had not yet taken.
		ctx, cancel := context.WithTimeout(context.Background(), shmGoodbyeTime)
		c.tell(ctx, shmStep{kind: shmGoodbye})
		cancel()
	}
	e := &c.caller.client.endpoint
	e.log.Debug("rpc: a connection ended", "peer", c.info.Remote, "error", errors.Join(err, c.segment.Close()))
	<-c.idle
	e.counters.closed(!drained && !unwanted)
}

// shmGoodbyeTime is how long Close waits for a server that is stopped.
const shmGoodbyeTime = 100 * time.Millisecond

func (c *shmConn) retire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isRetired {
		c.isRetired = true
		close(c.retired)
		c.noteIdle()
	}
}

func (c *shmConn) noteIdle() {
	if c.isRetired && len(c.free) == c.slots {
		close(c.idle)
		c.unwant()
	}
}

func (c *shmConn) tryLease() (shmLease, bool) {
	select {
	case c.permits <- struct{}{}:
		return c.takeSlot()
	default:
		return shmLease{}, false
	}
}

func (c *shmConn) lease(ctx context.Context) (shmLease, *Error) {
	select {
	case c.permits <- struct{}{}:
		if l, ok := c.takeSlot(); ok {
			return l, nil
		}
	case <-c.retired:
	case <-ctx.Done():
		return shmLease{}, c.caller.contextError(ctx).unsent()
	}
	return shmLease{}, errShmResend
}

func (c *shmConn) takeSlot() (l shmLease, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch last := len(c.free) - 1; {
	case c.isRetired:
		return l, false
	case last < 0:
		l.slot = uint16(c.slots)
		c.slots++
	default:
		l, c.free = c.free[last], c.free[:last]
	}
	l.seq++
	return l, true
}

func (c *shmConn) release(l shmLease) {
	c.mu.Lock()
	c.free = append(c.free, l)
	c.noteIdle()
	c.mu.Unlock()
	<-c.permits
}

// A shmExchange is the progress of one call.
type shmExchange struct {
	conn    *shmConn
	step    shmStep
	answer  shmAnswer
	head    []byte // of the reply
	body    []byte
	missing shmMessage // of those two
	ran     bool       // the handler may have
}

// exchange makes a call, and sees to the release of its slot.
func (c *shmConn) exchange(ctx context.Context, call *Call, l shmLease, t *tally) *Error {
	if len(call.Request) > c.info.MaxMessageSize {
		c.release(l)
		return tooLarge("request", len(call.Request), c.info.MaxMessageSize).unsent()
	}
	x := shmExchange{conn: c, step: shmStep{
		conn: c.id, seq: l.seq, slot: l.slot, flags: shmFirst,
		short: uint16(len(call.Method)), head: uint32(len(call.head)), size: uint32(len(call.Request)),
		timeout: int64(call.deadline.sub(now())),
	}}
	if call.defaultTimeout {
		x.step.flags |= shmDefaultTimeout
	}
	err := x.run(ctx, call)
	if x.ran {
		t.bytesSent += uint64(len(call.Request))
	}
	if err != nil {
		failure := x.failure(ctx, err)
		go c.cancel(l, failure.Code)
		return failure
	}
	c.release(l)
	if call.ReplyMetadata, err = parseMetadata(x.head); err != nil {
		return x.failure(ctx, err)
	}
	if x.answer.code != OK {
		return &Error{Code: x.answer.code, Message: string(x.body), notSent: !x.ran}
	}
	call.Reply = x.body
	t.bytesReceived += uint64(len(x.body))
	return nil
}

var methodSeed = maphash.MakeSeed()

func (x *shmExchange) run(ctx context.Context, call *Call) error {
	request := shmMessage{call.head, call.Request}
	room := max(shmSmall, min(shmAnswerSize+max(cap(call.Reply), len(call.Request)), shmDirect))
	if request.left() > shmDirect {
		var cancel context.CancelFunc
		ctx, cancel = x.conn.caller.bounded(ctx, call)
		defer cancel()
		room = shmSmall
		for request.left() > 0 && x.answer.flags&shmReplied == 0 {
			if err := x.send(ctx, shmTransferID, shmPut, &request, shmSmall, call); err != nil {
				return err
			}
		}
	}
	if x.answer.flags&shmReplied == 0 {
		x.ran = true
		id := shmMethodID + uint32(maphash.String(methodSeed, call.Method)%shmMethodIDs)
		err := x.send(ctx, id, shmRun, &request, room, call)
		x.ran = x.answer.flags&shmNotRun == 0 && !errors.Is(err, shmipc.ErrUnknownID)
		if err != nil {
			return err
		}
	}
	if x.missing.left() == 0 {
		return nil
	}
	ctx, cancel := x.conn.caller.bounded(ctx, call)
	defer cancel()
	for x.missing.left() > 0 {
		if err := x.send(ctx, shmTransferID, shmGet, &shmMessage{}, shmAnswerSize+min(x.missing.left(), shmChunk), call); err != nil {
			return err
		}
	}
	return nil
}

// send makes one step, with as much of request as a step carries.
func (x *shmExchange) send(ctx context.Context, id uint32, kind uint8, request *shmMessage, room int, call *Call) error {
	var refused error
	x.step.kind = kind
	err := x.conn.segment.CallInPlace(ctx, x.conn.base+id, shmipc.InPlace{
		InputSize: shmStepSize + min(request.left(), shmChunk), OutputSize: room,
		Build: func(in []byte) {
			x.step.encode(in)
			request.copyTo(in[shmStepSize:])
		},
		Read: func(out []byte) { refused = x.receive(out, call) },
	})
	x.step.flags &^= shmFirst
	if err != nil {
		return err
	}
	return refused
}

var errShmGone = errors.New("the server has dropped the connection or the transfer")

func (x *shmExchange) receive(out []byte, call *Call) error {
	a, part, err := parseShmAnswer(out, x.conn.info.MaxMessageSize)
	switch {
	case err != nil:
		return err
	case a.flags&shmGone != 0:
		x.answer = a
		return errShmGone
	case x.step.kind == shmGet:
		if len(part) == 0 {
			return violation("an empty chunk")
		}
	case a.flags&shmReplied != 0:
		x.answer, x.head = a, make([]byte, a.head)
		if size := int(a.size); a.code == OK && size <= cap(call.Reply) {
			x.body = call.Reply[:size]
		} else {
			x.body = make([]byte, size)
		}
		x.missing = shmMessage{x.head, x.body}
	case x.step.kind == shmRun:
		return violation("a call got no reply")
	}
	return x.missing.copyFrom(part)
}

func (x *shmExchange) failure(ctx context.Context, err error) (failure *Error) {
	c := x.conn
	handler, ended := errors.AsType[*shmipc.HandlerError](err)
	switch {
	case c.caller.ctx.Err() != nil:
		failure = errClientClosed
	case errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled):
		failure = c.caller.contextError(ctx)
	case errors.Is(err, shmipc.ErrNested):
		return newError(FailedPrecondition, "%w", err).unsent()
	case ended:
		failure = newError(Internal, "%s", handler.Message)
	case errors.Is(err, errProtocol):
		failure = newError(Internal, "%w", err)
	case !x.ran:
		c.retire()
		return errShmResend
	default:
		return newError(Unavailable, "the connection to %s was lost, and the call may have run: %w", c.info.Remote, err)
	}
	if !x.ran {
		return failure.unsent()
	}
	return failure
}

// cancel tells the server to drop a call, and then frees its slot.
func (c *shmConn) cancel(l shmLease, code Code) {
	defer c.release(l)
	ctx, cancel := context.WithTimeout(c.caller.ctx, time.Duration(c.caller.client.endpoint.KeepaliveTimeout))
	defer cancel()
	c.tell(ctx, shmStep{seq: l.seq, slot: l.slot, kind: shmCancel, short: uint16(code)})
}

// tell sends a step that only hastens what a deadline at the server does anyway.
func (c *shmConn) tell(ctx context.Context, step shmStep) {
	step.conn = c.id
	_ = c.segment.CallInPlace(ctx, c.base+shmTransferID, shmipc.InPlace{InputSize: shmStepSize, OutputSize: shmAnswerSize, Build: step.encode})
}
