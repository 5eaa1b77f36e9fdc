package transfer

import (
	"cmp"
	"log/slog"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// The fixed limits. [Config] has those of tickets and peers.
const (
	// MaxItems is the most items in a batch.
	MaxItems = 1 << 22
	// MaxParts is the most parts in a ticket.
	MaxParts = 8192
	// MaxNotification is the size of the longest notification.
	MaxNotification = 4096

	// A ticket keeps this many notifications until they are received. Further
	// ones wait in their holders.
	maxWaitingNotifications = 4096

	maxQueuePairs     = 8
	maxServiceLevel   = 15
	minTimeout        = time.Second
	maxControlMessage = 8 << 20 // the keys of over 100 TiB
)

// Config holds the settings of an [Engine]. The zero value suits most.
type Config struct {
	// Devices has the RDMA devices to use, each by its name or by one of its IP
	// addresses. The default is all that are usable, at Open or later.
	Devices []string
	// TCP moves the data over TCP, and opens no device. Both ends must set it.
	TCP bool

	// Listen is the TCP address, HOST:PORT, at which holders reach this engine.
	// By default the first Export listens on all addresses, at a free port.
	Listen string
	// Advertise has the addresses to put in tickets, as HOST or HOST:PORT, where
	// holders know this host by a name or through NAT. The default is where
	// the engine listens.
	Advertise []string
	// Source is the local address of TCP connections to owners. By default the
	// route chooses.
	Source netip.Addr

	// TOS is the type-of-service byte of RDMA packets, and ServiceLevel their
	// service level on InfiniBand. An end that sets none uses its peer's.
	TOS, ServiceLevel uint8
	// QueuePairs is the number for each pair of devices, from 1 (the default) to 8.
	QueuePairs int
	// Timeout is how long a batch waits for a working path. The default is
	// 10 s, and the least 1 s.
	Timeout time.Duration
	// ACKTimeout is the device's wait before it sends a packet again. After
	// seven such waits the path has failed. The default is 67 ms.
	ACKTimeout time.Duration

	// MaxTickets bounds the tickets that are not revoked. The default is 65,536.
	MaxTickets int
	// MaxPeers bounds the holders of this engine's tickets, and also its own
	// Remotes. The default is 4,096.
	MaxPeers int

	// Logger is told when a path or a device fails or recovers. The default is
	// [slog.Default].
	Logger *slog.Logger
}

func (c Config) withDefaults() Config {
	c.QueuePairs = cmp.Or(c.QueuePairs, 1)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Second)
	c.MaxTickets = cmp.Or(c.MaxTickets, 1<<16)
	c.MaxPeers = cmp.Or(c.MaxPeers, 4096)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

func (c *Config) check() error {
	switch {
	case c.TCP && len(c.Devices) > 0:
		return invalidf("TCP uses no RDMA device, but Devices names %q", c.Devices)
	case c.ServiceLevel > maxServiceLevel:
		return invalidf("ServiceLevel is %d, outside 0 to %d", c.ServiceLevel, maxServiceLevel)
	case c.QueuePairs < 1 || c.QueuePairs > maxQueuePairs:
		return invalidf("QueuePairs is %d, outside 1 to %d", c.QueuePairs, maxQueuePairs)
	case c.Timeout < minTimeout:
		return invalidf("Timeout is %v, below the least of %v", c.Timeout, minTimeout)
	case c.ACKTimeout < 0 || c.MaxTickets < 0 || c.MaxPeers < 0:
		return invalidf("ACKTimeout, MaxTickets and MaxPeers can't be negative")
	}
	if err := wire.CheckAddresses(withPort(c.Advertise, 1)); err != nil {
		return invalidf("Advertise: %v", err)
	}
	return nil
}

// classWith returns the class of this end's packets, given its peer's.
func (c *Config) classWith(peer wire.Class) wire.Class {
	return wire.Class{TOS: cmp.Or(c.TOS, peer.TOS), SL: cmp.Or(c.ServiceLevel, peer.SL)}
}

// rpcConfig returns the settings of the control connections.
func (c *Config) rpcConfig() rpc.Config {
	// What rpc would log reaches the caller as an error.
	config := rpc.Config{Logger: slog.New(slog.DiscardHandler)}

	// A silent address is given up early, so that another can be tried in time.
	config.Client.KeepaliveTimeout = rpc.Duration(c.Timeout / 4)
	config.Client.MaxMessageSize = maxControlMessage
	config.RDMA.ConnectRetries = new(0)
	if c.Source.IsValid() {
		config.Client.Source = c.Source.String()
	}

	// Each holder keeps a handler waiting. The spare room serves holders that
	// are changing address, and lets those over the limit be told so.
	config.Server.MaxConnections = 2*c.MaxPeers + 64
	config.Server.MaxHandlers = 2*c.MaxPeers + 4096
	config.Server.MaxMessageSize = maxControlMessage
	return config
}
