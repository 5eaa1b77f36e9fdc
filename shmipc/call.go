//go:build linux

package shmipc

import (
	"cmp"
	"context"
	"fmt"
	"time"
)

// A Call is one of the calls of [Segment.CallBatch].
type Call struct {
	// ID chooses the handler.
	ID uint32
	// Input is copied to the server, and its answer to the start of Output.
	Input, Output []byte
	// InPlace, if set, is used instead of Input and Output.
	InPlace *InPlace

	// N and Err are the result: the size of the output, or why there is none.
	N   int
	Err error
}

// InPlace describes a call whose input is built, and whose output is read, in
// the segment itself. Its cost doesn't depend on their size. The functions run
// in the calling goroutine, may be nil, and must not keep their argument.
type InPlace struct {
	// InputSize is the input's exact size, and OutputSize the room for the output.
	InputSize, OutputSize int
	// Build fills in the input, which holds old bytes, not zeros.
	Build func(in []byte)
	// Read gets the output, if the call succeeds.
	Read func(out []byte)
}

func (c *Call) sizes() (input, outputRoom int) {
	if c.InPlace != nil {
		return c.InPlace.InputSize, c.InPlace.OutputSize
	}
	return len(c.Input), len(c.Output)
}

// Call sends in to the server of id, copies the answer to the start of out, and
// returns its size. If the segment is full it waits for room.
//
// A call under a handler's context, or one derived from it, fails with
// [ErrNested]. The check can't see a handler that calls with an unrelated
// context. Should such calls wait for each other, [Config.Timeout] ends them.
func (s *Segment) Call(ctx context.Context, id uint32, in, out []byte) (n int, err error) {
	calls := [1]Call{{ID: id, Input: in, Output: out}}
	err = s.CallBatch(ctx, calls[:])
	return calls[0].N, err
}

// CallInPlace is like [Segment.Call], and copies nothing.
func (s *Segment) CallInPlace(ctx context.Context, id uint32, p InPlace) error {
	calls := [1]Call{{ID: id, InPlace: &p}}
	return s.CallBatch(ctx, calls[:])
}

// CallBatch sends all the calls at once, to any servers, and waits until each
// has its result. It sets N and Err in each, and returns the first error among
// them. A batch of more than [Geometry.MaxBatch] calls, or of more bytes than
// the data blocks, is refused whole with [ErrTooLarge].
func (s *Segment) CallBatch(ctx context.Context, calls []Call) error {
	b := s.client.batches.Get().(*batch)
	b.results = append(b.results[:0], make([]result, len(calls))...)
	cause := s.enter()
	if cause == nil {
		defer s.exit() //nolint:errcheck // Close has returned by the time that this can fail
		cause = s.guarded(func() error { return b.exchange(ctx, calls) })
	}
	var first error
	for i, r := range b.results {
		if !r.ok {
			r.err = fmt.Errorf("shmipc: call id %d on %q: %w", calls[i].ID, s.name, cmp.Or(r.err, cause, ErrCorrupt))
			first = cmp.Or(first, r.err)
		}
		calls[i].N, calls[i].Err = r.size, r.err
	}
	if !b.reserved { // or a fault cut it short
		s.client.batches.Put(b)
	}
	return first
}

// A result is kept apart from its Call: were Call.Err ever read back, the
// compiler would move the caller's buffers and closures to the heap.
type result struct {
	ok   bool
	size int
	err  error // if nil and not ok, that of the whole batch
}

// exchange returns an error for the calls to which it gave no result.
func (b *batch) exchange(ctx context.Context, calls []Call) error {
	if ctx.Value(handlerKey{}) != nil {
		return ErrNested
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	defer b.finish()
	if err := b.plan(calls); err != nil || len(b.flights) == 0 {
		return err
	}
	if err := b.reserve(ctx); err != nil {
		return err
	}
	step(stepReserved)
	var deadline int64
	if d, ok := ctx.Deadline(); ok && d.Before(lastUnixNano) {
		deadline = d.UnixNano()
	}
	for i := range b.flights {
		f := &b.flights[i]
		f.request.deadline = deadline
		b.send(f, &calls[f.call])
	}
	err := b.await(ctx)
	for i := range b.flights {
		f := &b.flights[i]
		b.results[f.call] = b.collect(f, &calls[f.call])
	}
	step(stepRead)
	return err
}

var lastUnixNano = time.Unix(0, 1<<63-1)

// A flight is the client's private record of a call. What it needs to free or
// to read comes from here, never back from the segment.
type flight struct {
	call    int // index in the batch
	server  memberID
	node    int
	request request
	open    bool // sent, and not yet seen to be done
}

func (f *flight) blocks() run { return run{int(f.request.firstBlock), int(f.request.blocks)} }

// plan finds each call's server and checks its size.
func (b *batch) plan(calls []Call) error {
	s := b.segment
	if len(calls) > s.MaxBatch {
		return fmt.Errorf("a batch of %d calls is %w, whose Geometry.MaxBatch is %d", len(calls), ErrTooLarge, s.MaxBatch)
	}
	for i := range calls {
		c := &calls[i]
		input, room := c.sizes()
		if input < 0 || room < 0 {
			return fmt.Errorf("sizes of %d and %d bytes: neither may be negative", input, room)
		}
		if input > MaxPayload || room > MaxPayload {
			return fmt.Errorf("%d bytes are %w: the most in one input or output is %d", max(input, room), ErrTooLarge, MaxPayload)
		}
		server := s.lookup(c.ID)
		if server == 0 {
			b.results[i].err = ErrUnknownID
			continue
		}
		blocks := s.blocksFor(input, room)
		b.blocks += blocks
		b.flights = append(b.flights, flight{call: i, server: server,
			request: request{id: c.ID, inputSize: uint32(input), outputRoom: uint32(room), blocks: uint32(blocks)}})
	}
	if b.blocks > s.Blocks {
		return fmt.Errorf("input and output that need %d blocks of %d bytes are %w, whose Geometry.Blocks is %d",
			b.blocks, s.BlockSize, ErrTooLarge, s.Blocks)
	}
	return nil
}

func (b *batch) send(f *flight, c *Call) {
	s := b.segment
	n := &s.nodes[f.node]
	input, _, _ := s.payload(n, &f.request)
	if c.InPlace == nil {
		copy(input, c.Input)
	} else if c.InPlace.Build != nil {
		c.InPlace.Build(input)
	}
	step(stepFilled)
	f.open = true
	n.request = f.request
	n.state.Store(uint64(newNodeState(s.id, f.server, phaseRequested)))
	step(stepRequested)

	// A server that stops watching a node looks at it once more, so either it
	// sees the store above or we see that it has stopped.
	server := s.member(f.server.index())
	if int(server.watched.Load()) != f.node+1 {
		s.list(f.server, f.node)
	}
	step(stepListed)
	server.requests.ring()
}

func (v *view) list(server memberID, node int) {
	v.pending(server.index())[node/64].Or(1 << (node % 64))
}

// collect delivers a call's output, if it has been answered.
func (b *batch) collect(f *flight, c *Call) result {
	s := b.segment
	n := &s.nodes[f.node]
	done := newNodeState(s.id, f.server, phaseDone)
	state := n.load() &^ flagMask
	if state != done {
		// Look again: a server may answer, and then die.
		alive := s.alive(f.server)
		switch state = n.load() &^ flagMask; {
		case state == done:
		case state.in(phaseDone) != done || state.phase() == phaseIdle:
			return result{err: corruptf("the call's node was overwritten")}
		case alive:
			return result{}
		default:
			return result{err: ErrPeerDied}
		}
	}
	f.open = false
	r := n.reply
	size := int(r.size)
	_, output, _ := s.payload(n, &f.request)
	switch {
	case r.outcome == outcomeOK && size <= len(output):
		if c.InPlace == nil {
			copy(c.Output, output[:size])
		} else if c.InPlace.Read != nil {
			c.InPlace.Read(output[:size:size])
		}
		return result{ok: true, size: size}
	case r.outcome >= outcomeFailed && r.outcome <= outcomeNested && size <= inlineSize:
		return result{err: &HandlerError{Message: string(n.inline[:size]), cause: r.outcome.cause()}}
	case r.outcome == outcomeShortOutput:
		return result{err: &ShortOutputError{Need: size, Have: len(output)}}
	case r.outcome == outcomeUnknownID:
		return result{err: ErrUnknownID}
	default:
		return result{err: corruptf("the call's node was overwritten (outcome %d, size %d)", r.outcome, size)}
	}
}
