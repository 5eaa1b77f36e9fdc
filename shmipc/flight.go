//go:build linux

package shmipc

import (
	"cmp"
	"fmt"
)

// A flight is the client's private record of a call. What it needs to free or
// to read comes from here, never back from the segment.
type flight struct {
	call    int // index in the batch
	server  memberID
	index   int // of node; between calls, where to look first
	node    *node
	request request
	output  []byte
	open    bool // sent, and not yet seen to be done
}

// plan finds a call's server and checks its size.
func (b *batch) plan(f *flight, id uint32, in, out []byte, p *InPlace) error {
	s := b.segment
	input, room := len(in), len(out)
	if p != nil {
		input, room = p.InputSize, p.OutputSize
	}
	if uint(input) > MaxPayload || uint(room) > MaxPayload {
		return sizeError(input, room)
	}
	f.server = s.lookup(id)
	if f.server == 0 {
		return ErrUnknownID
	}
	blocks := s.blocksFor(input, room)
	b.blocks += blocks
	if b.blocks > s.size.Blocks {
		return fmt.Errorf("input and output that need %d blocks of %d bytes are %w, whose Geometry.Blocks is %d",
			b.blocks, s.size.BlockSize, ErrTooLarge, s.size.Blocks)
	}
	r := &f.request
	r.id = id
	r.inputSize, r.outputRoom = uint32(input), uint32(room)
	r.blocks = uint32(blocks)
	r.flags = 0
	if p != nil && p.SkipZeroing && blocks > 0 {
		r.flags = skipZeroing
	}
	return nil
}

func sizeError(input, room int) error {
	if min(input, room) < 0 {
		return fmt.Errorf("a size of %d bytes is negative", min(input, room))
	}
	return fmt.Errorf("%d bytes are %w: the most in one input or output is %d", max(input, room), ErrTooLarge, MaxPayload)
}

func (s *Segment) send(f *flight, deadline hostTime, in []byte, p *InPlace) {
	step(stepReserved)
	f.request.deadline = deadline
	var input []byte
	input, f.output, _ = s.payload(f.node, &f.request)
	zero := f.request.flags&skipZeroing == 0
	if f.request.blocks != 0 {
		s.noteBlocks(f.request.blockRun(), !zero)
	}
	if p == nil {
		copy(input, in)
	} else {
		if zero {
			clear(input)
		}
		if p.Build != nil {
			p.Build(input)
		}
	}
	step(stepFilled)
	f.open = true
	f.node.request = f.request
	f.node.state.Store(uint64(newNodeState(s.id, f.server, phaseRequested)))
	step(stepRequested)

	// A server that stops watching a node looks at it once more, so either it
	// sees the store above or we see that it has stopped.
	server := s.members[f.server.index()]
	if int(server.watched.Load()) != f.index+1 {
		s.list(f.server, f.index)
	}
	step(stepListed)
	server.requests.notify()
}

func (v *view) list(server memberID, node int) {
	v.pending(server.index())[node/64].Or(1 << (node % 64))
}

// collect delivers a call's output. If the wait was interrupted before the
// answer came, it returns that error.
func (s *Segment) collect(f *flight, interrupted error, out []byte, p *InPlace) (int, error) {
	done := newNodeState(s.id, f.server, phaseDone)
	if f.node.load()&^flagMask != done {
		// Look again: a server may answer, and then die.
		alive := s.alive(f.server)
		switch state := f.node.load() &^ flagMask; {
		case state == done:
		case state.in(phaseDone) != done || state.phase() == phaseIdle:
			return 0, errOverwritten
		case alive:
			return 0, cmp.Or(interrupted, errOverwritten)
		case state.phase() == phaseRequested:
			return 0, errNeverTaken
		default:
			return 0, ErrPeerDied
		}
	}
	f.open = false
	r := f.node.reply
	size := int(r.size)
	if r.outcome != outcomeOK || size > len(f.output) {
		return 0, f.failure(r)
	}
	if p == nil {
		copy(out, f.output[:size])
	} else if p.Read != nil {
		p.Read(f.output[:size:size])
	}
	step(stepRead)
	return size, nil
}

var (
	errOverwritten = corruptf("the call's node was overwritten")
	errNeverTaken  = fmt.Errorf("%w before it took the call: %w", ErrPeerDied, ErrUnknownID)
)

func (f *flight) failure(r reply) error {
	switch {
	case r.outcome >= outcomeFailed && r.outcome <= outcomeNested && r.size <= inlineSize:
		return &HandlerError{Message: string(f.node.inline[:r.size]), cause: r.outcome.cause()}
	case r.outcome == outcomeShortOutput:
		return &ShortOutputError{Need: int(r.size), Have: len(f.output)}
	case r.outcome == outcomeUnknownID:
		return ErrUnknownID
	}
	return errOverwritten
}

func (s *Segment) acknowledge(f *flight) {
	if f.request.blocks != 0 {
		s.dataMap.release(s.id, f.request.blockRun())
		step(stepBlocksFreed)
	}
	s.nodeMap.releaseOne(s.id, f.index)
	step(stepAcknowledged)
}
