package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

// Config holds the settings of [Dial], [Resolve] and [Listen]. Its zero value
// means the defaults.
type Config struct {
	PortSpace PortSpace
	// Source is the local address to dial from, and SourcePort its port. By
	// default the routing table and the kernel choose.
	Source     netip.Addr
	SourcePort uint16
	// Device, if set, restricts a dial or a listener to the address of the
	// GID that it selects.
	Device uverbs.Selector

	// ResolveTimeout bounds one attempt to resolve an address or a route (2 s
	// by default). Attempts go on until the context's deadline or, if it has
	// none, for 10 s. All but the last of a name's addresses get two.
	ResolveTimeout time.Duration
	// EventTimeout bounds a wait for the peer's answer. The default is 30 s.
	EventTimeout time.Duration
	// Backlog is how many requests may wait for Accept or Request. Further
	// ones are rejected with RejectNoResources. The default is 1024.
	Backlog int
	// RebindTimeout is how long a listener waits for its address to come back
	// to an RDMA device. The default is 10 s; negative means for ever.
	RebindTimeout time.Duration

	// TOS is the IP type of service of the packets that this end sends: DSCP
	// times 4, plus the ECN bits. With zero, a dial uses the port's default
	// and a listener answers in each dialer's class.
	TOS uint8
	// ServiceLevel, from 1 to 15, is the InfiniBand service level of the
	// packets that this end sends. With zero it is the path's, which the subnet
	// manager (on RoCE, the kernel) derives from the dialer's TOS.
	ServiceLevel uint8
	// ReuseAddr lets dials share a SourcePort. A listener never shares its
	// port, and doesn't need this to get it back after a restart.
	ReuseAddr bool
	// ACKTimeout is the time before a packet is sent again. It is rounded up
	// to 4.096 µs times a power of two; the default is 268 ms.
	ACKTimeout time.Duration
	// Retries is how often a packet is sent again before the connection
	// fails: at most 7, which on Soft-RoCE means for ever, and 6 by default.
	// Negative means never.
	Retries int
	// RNRRetries is the same for a message of the peer's that finds no receive
	// posted here. The default, 7, means for ever.
	RNRRetries int
	// ReadDepth is how many reads and atomics may be in flight each way, if
	// the devices and the peer allow as many: at most 255, and 16 by default.
	// Negative allows none.
	ReadDepth int

	// The rest is for Dial and Accept only.

	// QP sizes the queue pair. Its type and its completion queues are set for
	// you.
	QP uverbs.QPConfig
	// Data is the private data for the peer.
	Data []byte
	// Prepare, if set, runs once the queue pair exists and before the peer can
	// send: post receives there. In Accept it also sees PeerData, and its
	// error rejects the request.
	Prepare func(*Conn) error
}

const (
	defaultResolveTimeout = 2 * time.Second
	defaultResolveTotal   = 10 * time.Second
	defaultEventTimeout   = 30 * time.Second
	defaultRebindTimeout  = 10 * time.Second
	defaultACKTimeout     = 4096 * time.Nanosecond << 16
	defaultRetries        = 6
	defaultReadDepth      = 16
	maxRetries            = 7
	maxReadDepth          = 255
	maxServiceLevel       = 15
)

// settle checks c and fills in the defaults.
func (c *Config) settle() error {
	switch {
	case c.ResolveTimeout < 0 || c.EventTimeout < 0 || c.ACKTimeout < 0 || c.Backlog < 0:
		return errors.New("the timeouts and the backlog can't be negative")
	case c.Retries > maxRetries || c.RNRRetries > maxRetries:
		return fmt.Errorf("%d retries are more than the %d that RDMA allows", max(c.Retries, c.RNRRetries), maxRetries)
	case c.ServiceLevel > maxServiceLevel:
		return fmt.Errorf("a service level of %d is more than the %d that RDMA allows", c.ServiceLevel, maxServiceLevel)
	case c.ReadDepth > maxReadDepth:
		return fmt.Errorf("a read depth of %d is more than the %d that RDMA allows", c.ReadDepth, maxReadDepth)
	}
	source, err := ifaddr.NameZone(c.Source.Unmap())
	if err != nil {
		return fmt.Errorf("the source %s: %w", c.Source, err)
	}
	c.Source = source
	c.RebindTimeout = cmp.Or(c.RebindTimeout, defaultRebindTimeout)
	c.ResolveTimeout = cmp.Or(c.ResolveTimeout, defaultResolveTimeout)
	c.EventTimeout = cmp.Or(c.EventTimeout, defaultEventTimeout)
	c.ACKTimeout = cmp.Or(c.ACKTimeout, defaultACKTimeout)
	c.Retries = max(cmp.Or(c.Retries, defaultRetries), 0)
	c.RNRRetries = max(cmp.Or(c.RNRRetries, maxRetries), 0)
	c.ReadDepth = max(cmp.Or(c.ReadDepth, defaultReadDepth), 0)
	return nil
}

// newID makes an id with c's options.
func (c *Config) newID(channel *Channel) (*ID, error) {
	id, err := channel.NewID(c.PortSpace)
	if err != nil {
		return nil, err
	}
	if c.TOS != 0 {
		err = id.SetTOS(c.TOS)
	}
	if c.ReuseAddr {
		err = errors.Join(err, id.SetReuseAddr(true))
	}
	if err != nil {
		return nil, errors.Join(err, id.Close())
	}
	return id, nil
}

// classify puts a path in this end's class. The kernel gives an accepted
// connection the dialer's, and has no option for the service level.
func (c *Config) classify(path *uverbs.Path) {
	path.TrafficClass = cmp.Or(c.TOS, path.TrafficClass)
	path.SL = cmp.Or(c.ServiceLevel, path.SL)
}

// eventContext bounds a wait for the peer.
func (c *Config) eventContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, c.EventTimeout,
		fmt.Errorf("the event timeout of %v passed: %w", c.EventTimeout, context.DeadlineExceeded))
}
