package multiqp

import "github.com/goverbs/goverbs/uverbs"

// Stats describe a Conn and count its work.
type Stats struct {
	Address uverbs.Address // this end's
	MTU     uverbs.MTU     // the smaller of the two ends'
	// TOS and ServiceLevel are those that this end sends with.
	TOS, ServiceLevel uint8
	// Window is the most bytes in flight each way, as the ends agreed.
	Window int
	// Resent is the number of chunks that were taken over from failed queue pairs.
	Resent uint64
	QPs    []QPStats
}

// QPStats describe one queue pair, and those that it replaced. The bytes are
// those of the streams.
type QPStats struct {
	Number, FlowLabel        uint32
	BytesSent, BytesReceived uint64
	// Err is why it failed, or nil while it works.
	Err error
	// Failures counts how often it or an attempt to rebuild it has failed, and
	// LastErr is the latest cause. Both stay once it works again.
	Failures int
	LastErr  error
}

// Stats returns the counters so far.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := c.group
	stats := Stats{
		Address: g.address, MTU: g.peer.MTU, TOS: g.config.TOS, ServiceLevel: g.config.ServiceLevel,
		Window: c.slots * c.chunk, Resent: c.resent,
	}
	for i := range c.lanes {
		stats.QPs = append(stats.QPs, c.lanes[i].stats)
	}
	return stats
}
