package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// peerGoneError is a handshake that failed through no fault of this end.
type peerGoneError struct{ error }

func (e peerGoneError) Unwrap() error { return e.error }

// Connect asks the listener for a connection, with private data, and returns
// once that is established. Any failure but oversized data ends the Conn.
func (c *Conn) Connect(ctx context.Context, data []byte) error {
	if c.listener != nil {
		return c.opError("dial", errors.New("this is a request: call Accept or Reject"))
	}
	if err := checkData(stepConnect, data, c.config.PortSpace.limits().connect); err != nil {
		return c.opError("dial", err)
	}
	return c.opError("dial", c.handshake(ctx, data, c.connect))
}

// Accept answers a request, with private data, and returns once the connection
// is established. Any failure but oversized data ends the Conn.
//
// If the peer's MTU is larger than this end's, the last 8 of the
// MaxAcceptData bytes are needed to tell it so.
func (c *Conn) Accept(ctx context.Context, data []byte) error {
	if c.listener == nil {
		return c.opError("accept", errors.New("this is no request: call Connect"))
	}
	if err := checkData(stepAccept, data, c.config.PortSpace.limits().accept); err != nil {
		return c.opError("accept", err)
	}
	return c.opError("accept", c.handshake(ctx, data, c.accept))
}

// Reject refuses a request, with private data, and closes the Conn. If the
// data is oversized it does neither.
func (c *Conn) Reject(data []byte) error {
	if c.listener == nil || readField(c, &c.stage) == stageEstablished {
		return c.opError("reject", errors.New("this is no waiting request"))
	}
	err := c.id.Reject(data)
	if errors.Is(err, syscall.EMSGSIZE) {
		return c.opError("reject", err)
	}
	if errors.Is(err, syscall.EINVAL) {
		err = nil // the peer has given up, which comes to the same
	}
	return c.opError("reject", errors.Join(err, c.Close()))
}

func (c *Conn) handshake(ctx context.Context, data []byte, side func(context.Context, *uverbs.QP, ConnParam) error) error {
	qp, err := c.beginHandshake()
	if err != nil {
		return err
	}
	ctx, cancel := c.config.eventContext(ctx)
	defer cancel()
	if err = ctx.Err(); err == nil {
		err = side(ctx, qp, c.offer(qp, data))
	}
	c.mu.Lock()
	if closed := c.usableLocked(); closed != nil {
		err = closed
	} else if err == nil {
		c.stage = stageEstablished
	}
	c.mu.Unlock()
	if err != nil {
		c.end(err)
		_ = c.channel.Close() // destroying the id is the only way to call the handshake off
		return err
	}
	c.channel.divert(c.watch)
	return nil
}

func (c *Conn) beginHandshake() (*uverbs.QP, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.usableLocked(); err != nil {
		return nil, err
	}
	if c.stage != stageNew {
		return nil, syscall.EISCONN
	}
	if c.qp == nil {
		return nil, errNoQP
	}
	c.stage = stageHandshake
	return c.qp, nil
}

var errNoQP = errors.New("there is no queue pair: call Attach or CreateQP first")

// await waits for the event that ends a handshake.
func (c *Conn) await(ctx context.Context, s step) (Event, error) {
	event, err := c.channel.Next(ctx)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return event, fmt.Errorf("%s: %w (%s)", s, context.Cause(ctx), hints[stepConnect][syscall.ETIMEDOUT])
	case err != nil:
		return event, explain(s, err)
	}
	return event, event.Err
}

func (c *Conn) connect(ctx context.Context, qp *uverbs.QP, offer ConnParam) error {
	if err := c.id.Connect(offer); err != nil {
		return err
	}
	answer, err := c.await(ctx, stepConnect)
	if err != nil {
		return err
	}
	var agreed terms
	if c.config.PortSpace == TCP {
		if n := takeNote(answer.Param.Data); n.kind == noteMTU {
			agreed.mtu = mtuOfCode(n.value)
		}
		if agreed, err = c.ready(qp, offer.within(&answer.Param), agreed.mtu); err != nil {
			return err
		}
		if err := c.id.Establish(); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.peer = answer.Param
	c.terms = agreed
	if c.config.PortSpace == UDP {
		c.dest = answer.Dest
		c.config.classify(&c.dest.Path)
	}
	return nil
}

func (c *Conn) accept(ctx context.Context, qp *uverbs.QP, offer ConnParam) error {
	if c.config.PortSpace == UDP {
		return blamePeer(c.id.Accept(offer))
	}
	if err := c.id.SetACKTimeout(c.config.ACKTimeout); err != nil {
		return err
	}
	mtu, err := c.listener.mtus.of(c)
	if err != nil {
		return err
	}
	offer = offer.within(&c.peer)
	agreed, err := c.ready(qp, offer, mtu)
	if err != nil {
		return err
	}
	// The kernel takes the dialer's MTU on trust, and larger packets would
	// vanish. The answer has no field for an MTU, hence the note.
	if agreed.lowered {
		if err := checkData(stepAccept, offer.Data, MaxAcceptData-noteSize); err != nil {
			return fmt.Errorf("the peer has to be told of this end's smaller MTU: %w", err)
		}
		offer.Data = withNote(offer.Data, MaxAcceptData, note{noteMTU, codeOfMTU(agreed.mtu)})
	}
	if err := c.id.Accept(offer); err != nil {
		return blamePeer(err)
	}
	switch event, err := c.await(ctx, stepAccept); {
	case event.Type == EventDisconnected:
		// The confirmation was lost, but the peer had a connection and may
		// have sent on it. Its end is reported as for any other.
		queues.Lock()
		c.channel.pushLocked(event)
		queues.Unlock()
	case err != nil:
		return peerGoneError{err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.terms = agreed
	return nil
}

// blamePeer marks the errno by which the kernel says that a request is no longer waiting.
func blamePeer(err error) error {
	if errors.Is(err, syscall.EINVAL) {
		return peerGoneError{err}
	}
	return err
}

// within lowers p's depths to what the peer asks for and allows.
func (p ConnParam) within(peer *ConnParam) ConnParam {
	p.ResponderResources = min(p.ResponderResources, peer.ResponderResources)
	p.InitiatorDepth = min(p.InitiatorDepth, peer.InitiatorDepth)
	return p
}
