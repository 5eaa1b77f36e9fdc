//go:build linux

package shmipc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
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
// the segment itself. The functions run in the calling goroutine, and may be
// nil. Like an [io.Writer], they must not keep their argument.
type InPlace struct {
	// InputSize is the input's exact size, and OutputSize the room for the output.
	InputSize, OutputSize int
	// Build fills in the input, which starts as zeros.
	Build func(in []byte)
	// Read gets the output, if the call succeeds.
	Read func(out []byte)
	// SkipZeroing makes the cost of a call nearly independent of its size. What
	// Build or the handler leaves unwritten may then hold bytes of this
	// Segment's earlier calls, to any server, but never those of another client.
	SkipZeroing bool
}

// Call sends in to the server of id, copies the answer to the start of out, and
// returns its size. If the segment is full it waits for room.
//
// A call under a handler's context, or one derived from it, fails with
// [ErrNested]. The check can't see a handler that calls with an unrelated
// context. Should such calls wait for each other, [Config.Timeout] ends them.
func (s *Segment) Call(ctx context.Context, id uint32, in, out []byte) (n int, err error) {
	if n, err = s.call(ctx, id, in, out, nil); err != nil {
		return 0, s.callError(id, err)
	}
	return n, nil
}

// CallInPlace is like [Segment.Call], and copies nothing.
func (s *Segment) CallInPlace(ctx context.Context, id uint32, p InPlace) error {
	if _, err := s.call(ctx, id, nil, nil, &p); err != nil {
		return s.callError(id, err)
	}
	return nil
}

func (s *Segment) callError(id uint32, err error) error {
	return fmt.Errorf("shmipc: call id %d on %q: %w", id, s.name, err)
}

// call is a batch of one without its loops, and with guarded written out:
// together they would cost a quarter of a round trip.
func (s *Segment) call(ctx context.Context, id uint32, in, out []byte, p *InPlace) (n int, err error) {
	if err := s.admit(ctx); err != nil {
		return 0, err
	}
	b := s.client.batches.Get().(*batch)
	panicked := debug.SetPanicOnFault(true)
	finished := false
	defer func() {
		debug.SetPanicOnFault(panicked)
		if !finished {
			defer s.exit()                                         //nolint:errcheck // as below
			_ = s.guarded(func() error { b.finish(); return nil }) // Err reports a fault
			if r := recover(); r != nil {
				err = s.faulted(r)
			}
			return
		}
		s.client.batches.Put(b)
		_ = s.exit() // Close has returned by the time that this can fail
	}()

	f := b.add()
	if err = b.plan(f, id, in, out, p); err == nil {
		err = b.reserve(ctx)
	}
	if err == nil {
		s.send(f, deadlineOf(ctx), in, p)
		n, err = s.collect(f, b.await(ctx), out, p)
	}
	b.finish()
	finished = true
	return n, err
}

// admit enters the segment for a call under ctx.
func (s *Segment) admit(ctx context.Context) error {
	if ctx.Value(handlerKey{}) != nil {
		return ErrNested
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.enter()
}

// CallBatch sends all the calls at once, to any servers, and waits until each
// has its result. It sets N and Err in each, and returns the first error among
// them. A batch of more than [Geometry.MaxBatch] calls, or of more bytes than
// the data blocks, is refused whole with [ErrTooLarge].
func (s *Segment) CallBatch(ctx context.Context, calls []Call) error {
	// Call.Err is never read back, or the compiler would move the caller's
	// buffers and closures to the heap.
	var first error
	result := func(i, n int, err error) {
		if err != nil {
			err = s.callError(calls[i].ID, err)
			first = cmp.Or(first, err)
		}
		calls[i].N, calls[i].Err = n, err
	}
	err := s.admit(ctx)
	if err == nil {
		defer s.exit() //nolint:errcheck // Close has returned by the time that this can fail
		err = s.guarded(func() error { return s.callBatch(ctx, calls, result) })
	}
	if err != nil {
		first = nil
		for i := range calls {
			result(i, 0, err)
		}
	}
	return first
}

// callBatch gives each call a result, or returns an error for them all.
func (s *Segment) callBatch(ctx context.Context, calls []Call, result func(i, n int, err error)) error {
	if len(calls) > s.size.MaxBatch {
		return fmt.Errorf("a batch of %d calls is %w, whose Geometry.MaxBatch is %d", len(calls), ErrTooLarge, s.size.MaxBatch)
	}
	b := s.client.batches.Get().(*batch)
	defer func() {
		b.finish()
		s.client.batches.Put(b)
	}()
	for i := range calls {
		c, f := &calls[i], b.add()
		f.call = i
		if err := b.plan(f, c.ID, c.Input, c.Output, c.InPlace); errors.Is(err, ErrUnknownID) {
			b.flights = b.flights[:len(b.flights)-1]
		} else if err != nil {
			return err
		}
	}
	if err := b.reserve(ctx); err != nil {
		return err
	}
	deadline := deadlineOf(ctx)
	for i := range b.flights {
		f := &b.flights[i]
		s.send(f, deadline, calls[f.call].Input, calls[f.call].InPlace)
	}
	interrupted := b.await(ctx)
	flights := b.flights
	for i := range calls {
		if len(flights) == 0 || flights[0].call != i {
			result(i, 0, ErrUnknownID)
			continue
		}
		n, err := s.collect(&flights[0], interrupted, calls[i].Output, calls[i].InPlace)
		result(i, n, err)
		flights = flights[1:]
	}
	return nil
}
