package multiqp

import (
	"cmp"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
)

// MaxQPs is the most queue pairs that a connection can have.
const MaxQPs = wire.MaxQPs

// Config holds the settings of one end. The zero value means the defaults.
type Config struct {
	// Device constrains the choice of device and GID. By default they are those
	// of the TCP connection's local address, if that has any.
	Device uverbs.Selector
	// QPs is the number of queue pairs, up to MaxQPs, and must be the same at
	// both ends. The default is 4.
	QPs int
	// Depth is the number of outstanding requests of a queue pair, each way, up
	// to 4096. The default is 16.
	Depth int
	// CQEntries is the size of the shared CQ, which is raised to what QPs and
	// Depth need. The default is 256.
	CQEntries int
	// ChunkSize is the most that one request of a Conn carries, from 256 bytes
	// to 8 MiB. The default is 64 KiB.
	ChunkSize int
	// Window is the memory that a Conn locks for each direction, and so the most
	// that is in flight: from ChunkSize to 1 GiB. The default is 2 MiB, or two
	// chunks if that is more. It is halved, down to two chunks, while the process
	// is short of locked memory.
	Window int
	// Timeout bounds the TCP connect, the handshake, the first probe of the path
	// and the fixed exchange, each. The default is 10 s.
	Timeout time.Duration
	// ACKTimeout is the wait before a packet is sent again. After seven in a
	// row a queue pair fails. The default is 268 ms.
	ACKTimeout time.Duration
	// OutageTimeout is how long a Conn goes on rebuilding its queue pairs while
	// none works. The default is 1 minute. If TCP's path is cut too, a Conn
	// outlives a cut of half as long, since TCP's retries back off.
	OutageTimeout time.Duration
	// TOS is the IP type-of-service byte of the RDMA packets that this end sends,
	// and ServiceLevel, from 0 to 15, their InfiniBand service level. A Listener
	// that leaves one 0 takes its client's, except in the fixed exchange.
	TOS, ServiceLevel uint8
}

// resolved fills in the defaults, except that of Window, and checks the limits.
func (c Config) resolved() (Config, error) {
	c.QPs = cmp.Or(c.QPs, 4)
	c.Depth = cmp.Or(c.Depth, 16)
	c.CQEntries = cmp.Or(c.CQEntries, 256)
	c.ChunkSize = cmp.Or(c.ChunkSize, 64<<10)
	c.OutageTimeout = cmp.Or(c.OutageTimeout, time.Minute)
	c.Timeout, c.ACKTimeout = cmp.Or(c.Timeout, 10*time.Second), cmp.Or(c.ACKTimeout, 268*time.Millisecond)
	for _, limit := range []struct {
		name               string
		value, least, most int
	}{
		{"QPs", c.QPs, 1, MaxQPs}, {"Depth", c.Depth, 1, wire.MaxDepth},
		{"ChunkSize", c.ChunkSize, wire.MinChunk, wire.MaxChunk}, {"Window", cmp.Or(c.Window, c.ChunkSize), c.ChunkSize, wire.MaxWindow},
		{"ServiceLevel", int(c.ServiceLevel), 0, wire.MaxServiceLevel},
	} {
		if limit.value < limit.least || limit.value > limit.most {
			return c, fmt.Errorf("%s is %d; it must be from %d to %d", limit.name, limit.value, limit.least, limit.most)
		}
	}
	if c.CQEntries < 0 || c.Timeout < 0 || c.ACKTimeout < 0 || c.OutageTimeout < 0 {
		return c, fmt.Errorf("CQEntries (%d), Timeout (%v), ACKTimeout (%v) and OutageTimeout (%v) can't be negative",
			c.CQEntries, c.Timeout, c.ACKTimeout, c.OutageTimeout)
	}
	c.CQEntries = max(c.CQEntries, 2*c.QPs*c.Depth)
	return c, nil
}

// failure words the error of an exported call, or returns nil.
func failure(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("multiqp: %s: %w", operation, err)
}
