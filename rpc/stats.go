package rpc

import "sync/atomic"

// Stats are the counters of a [Client] or a [Server] since it was made, and
// its present use of resources.
type Stats struct {
	Calls    uint64 `json:"calls"`     // finished, with or without an error
	Errors   uint64 `json:"errors"`    // of those, the ones that failed
	Timeouts uint64 `json:"timeouts"`  // of those, the ones with DeadlineExceeded
	Panics   uint64 `json:"panics"`    // handlers that panicked
	InFlight int    `json:"in_flight"` // begun and not finished

	BytesSent     uint64 `json:"bytes_sent"`     // payloads of requests or replies
	BytesReceived uint64 `json:"bytes_received"` //

	Connections        int    `json:"connections"`         // open now
	Connects           uint64 `json:"connects"`            // made
	ConnectFailures    uint64 `json:"connect_failures"`    // attempts that failed or were refused
	ConnectionFailures uint64 `json:"connection_failures"` // connections ended by an error

	Sends           uint64 `json:"sends"`            // packets, each with one message or several
	SendCompletions uint64 `json:"send_completions"` // Sends that were signalled
	Reads           uint64 `json:"reads"`            // RDMA Reads
	Polls           uint64 `json:"polls"`            // polls that found completions
	CreditStalls    uint64 `json:"credit_stalls"`    // times that the peer had no receive left
	PoolStalls      uint64 `json:"pool_stalls"`      // times that a transfer got no data block

	MetadataPoolBytes int `json:"metadata_pool_bytes"` // held now
	DataPoolBytes     int `json:"data_pool_bytes"`     //
}

// ConnectionInfo describes one open connection, and what it was granted.
type ConnectionInfo struct {
	Local  string `json:"local"`
	Remote string `json:"remote"`

	Receives       int `json:"receives"`         // posted at this end
	PeerReceives   int `json:"peer_receives"`    // posted at the other
	PacketSize     int `json:"packet_size"`      // the smaller metadata block
	MaxCalls       int `json:"max_calls"`        // in flight at once
	MaxMessageSize int `json:"max_message_size"` // the smaller of the two ends'

	// The rest is set for rdma:// only.
	Device        string `json:"device,omitempty"`
	MTU           int    `json:"mtu,omitempty"`
	SendWR        int    `json:"send_wr,omitempty"`
	SendSGE       int    `json:"send_sge,omitempty"`
	RecvWR        int    `json:"recv_wr,omitempty"`
	RecvSGE       int    `json:"recv_sge,omitempty"`
	MaxInlineData int    `json:"max_inline_data,omitempty"`
	CQEntries     int    `json:"cq_entries,omitempty"`
}

type counters struct {
	begun, calls, errors, timeouts, panics        atomic.Uint64
	bytesSent, bytesReceived                      atomic.Uint64
	connections                                   atomic.Int64
	connects, connectFailures, connectionFailures atomic.Uint64
	sends, sendCompletions, reads, polls          atomic.Uint64
	creditStalls, poolStalls                      atomic.Uint64
}

// A tally counts calls under a lock that their path holds anyway, which costs
// far less than the shared counters that it is added to once in a batch.
type tally struct {
	begun, calls, errors, timeouts, bytesSent, bytesReceived uint64
}

func (t *tally) finish(code Code) {
	t.calls++
	if code != OK {
		t.errors++
	}
	if code == DeadlineExceeded {
		t.timeouts++
	}
}

// add moves t into the counters.
func (c *counters) add(t *tally) {
	addTo(&c.begun, t.begun) // before calls, so that InFlight is never negative
	addTo(&c.calls, t.calls)
	addTo(&c.errors, t.errors)
	addTo(&c.timeouts, t.timeouts)
	addTo(&c.bytesSent, t.bytesSent)
	addTo(&c.bytesReceived, t.bytesReceived)
	*t = tally{}
}

func addTo(counter *atomic.Uint64, n uint64) {
	if n != 0 {
		counter.Add(n)
	}
}

// refused counts a call that ended before it reached a transport.
func (c *counters) refused(code Code) {
	t := tally{begun: 1}
	t.finish(code)
	c.add(&t)
}

// opened and closed count a connection; closed takes whether it failed.
func (c *counters) opened() {
	c.connects.Add(1)
	c.connections.Add(1)
}

func (c *counters) closed(failed bool) {
	if failed {
		c.connectionFailures.Add(1)
	}
	c.connections.Add(-1)
}

func (e *endpoint) snapshot() Stats {
	c := &e.counters
	calls := c.calls.Load()
	return Stats{
		Calls:              calls,
		Errors:             c.errors.Load(),
		Timeouts:           c.timeouts.Load(),
		Panics:             c.panics.Load(),
		InFlight:           int(c.begun.Load() - calls),
		BytesSent:          c.bytesSent.Load(),
		BytesReceived:      c.bytesReceived.Load(),
		Connections:        int(c.connections.Load()),
		Connects:           c.connects.Load(),
		ConnectFailures:    c.connectFailures.Load(),
		ConnectionFailures: c.connectionFailures.Load(),
		Sends:              c.sends.Load(),
		SendCompletions:    c.sendCompletions.Load(),
		Reads:              c.reads.Load(),
		Polls:              c.polls.Load(),
		CreditStalls:       c.creditStalls.Load(),
		PoolStalls:         c.poolStalls.Load(),
		MetadataPoolBytes:  e.metadataPool.inUse() * e.MetadataBlockSize,
		DataPoolBytes:      e.dataPool.inUse() * e.DataBlockSize,
	}
}
