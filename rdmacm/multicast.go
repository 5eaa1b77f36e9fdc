package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// membership is a group that a Conn has joined, or is joining.
type membership struct {
	outcome  chan Event
	answered bool
	attached *uverbs.Path
}

// Join joins a multicast group and, unless sendOnly, makes the queue pair
// receive its datagrams. It returns where to send to the group.
//
// It needs a Conn of the UDP port space with a queue pair. To get one without
// a peer, call [Resolve] with the group's address and a Source or a Device.
func (c *Conn) Join(ctx context.Context, group netip.Addr, sendOnly bool) (Dest, error) {
	dest, err := c.join(ctx, group, sendOnly)
	return dest, c.opError("join "+group.String()+" on", err)
}

func (c *Conn) join(ctx context.Context, group netip.Addr, sendOnly bool) (Dest, error) {
	member, err := c.beginJoin(group, sendOnly)
	if err != nil {
		return Dest{}, err
	}
	ctx, cancel := c.config.eventContext(ctx)
	defer cancel()
	var event Event
	select {
	case event = <-member.outcome:
	case <-c.done:
		return Dest{}, c.err
	case <-ctx.Done():
		event.Err = context.Cause(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.groups[group] != member {
		return Dest{}, fmt.Errorf("it was left meanwhile: %w", net.ErrClosed)
	}
	if path := event.Dest.Path; event.Err == nil && !sendOnly {
		event.Err = c.qp.AttachMulticast(path.GID, path.LID)
		if event.Err == nil {
			member.attached = &path
		}
	}
	if event.Err != nil {
		return Dest{}, errors.Join(event.Err, c.leaveLocked(group))
	}
	c.config.classify(&event.Dest.Path)
	return event.Dest, nil
}

func (c *Conn) beginJoin(group netip.Addr, sendOnly bool) (*membership, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch err := c.usableLocked(); {
	case err != nil:
		return nil, err
	case c.config.PortSpace != UDP || c.stage != stageEstablished:
		return nil, errors.New("resolve a multicast address, or connect, in the UDP port space first")
	case c.qp == nil:
		return nil, errNoQP
	}
	if err := c.id.Join(group, sendOnly); err != nil {
		return nil, err
	}
	if c.groups == nil {
		c.groups = map[netip.Addr]*membership{}
	}
	member := &membership{outcome: make(chan Event, 1)}
	c.groups[group] = member
	return member, nil
}

// groupEvent passes an event on to Join. A later one is the fabric dropping
// the membership, which would otherwise look like a silent group.
func (c *Conn) groupEvent(event Event) {
	c.mu.Lock()
	member := c.groups[event.Group]
	first := member != nil && !member.answered
	if first {
		member.answered = true
		member.outcome <- event
	}
	c.mu.Unlock()
	if member != nil && !first && event.Err != nil {
		c.end(fmt.Errorf("the membership of %s was lost: %w", event.Group, event.Err))
	}
}

// Leave undoes Join, as Close does too.
func (c *Conn) Leave(group netip.Addr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage == stageClosed {
		return c.opError("leave "+group.String()+" on", net.ErrClosed)
	}
	return c.opError("leave "+group.String()+" on", c.leaveLocked(group))
}

func (c *Conn) leaveLocked(group netip.Addr) (err error) {
	member := c.groups[group]
	if member == nil {
		return fmt.Errorf("it was not joined: %w", syscall.EADDRNOTAVAIL)
	}
	delete(c.groups, group)
	if path := member.attached; path != nil {
		err = c.qp.DetachMulticast(path.GID, path.LID)
	}
	return errors.Join(err, c.id.Leave(group))
}
