package rpc

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/rpc/internal/link"
)

// Stats are the counters of a [Client] or a [Server] since it was made, and
// its present use of resources.
type Stats struct {
	Calls    uint64 `json:"calls"`     // finished, with or without an error
	Errors   uint64 `json:"errors"`    // of those, the ones that failed
	Timeouts uint64 `json:"timeouts"`  // of those, the ones with DeadlineExceeded
	Panics   uint64 `json:"panics"`    // handlers that panicked
	InFlight int    `json:"in_flight"` // begun and not finished

	Streams          uint64 `json:"streams"`           // finished, with or without an error
	StreamErrors     uint64 `json:"stream_errors"`     // of those, the ones that failed
	OpenStreams      int    `json:"open_streams"`      // begun and not finished
	MessagesSent     uint64 `json:"messages_sent"`     // on streams
	MessagesReceived uint64 `json:"messages_received"` //

	BytesSent     uint64 `json:"bytes_sent"`     // payloads of requests, replies and messages
	BytesReceived uint64 `json:"bytes_received"` //

	Connections        int    `json:"connections"`         // open now
	Connects           uint64 `json:"connects"`            // made
	ConnectFailures    uint64 `json:"connect_failures"`    // attempts that failed or were refused
	ConnectionFailures uint64 `json:"connection_failures"` // connections ended by an error

	Sends           uint64 `json:"sends"`            // packets, each with one message or several
	SendCompletions uint64 `json:"send_completions"` // Sends that were signalled
	Reads           uint64 `json:"reads"`            // RDMA Reads, which only servers make
	Writes          uint64 `json:"writes"`           // RDMA Writes, likewise
	Polls           uint64 `json:"polls"`            // polls that found something for a connection
	CreditStalls    uint64 `json:"credit_stalls"`    // times that the peer had no receive left
	PoolStalls      uint64 `json:"pool_stalls"`      // times that a transfer got no data block

	// Held now. Clients that share pools each report the whole.
	MetadataPoolBytes int `json:"metadata_pool_bytes"`
	DataPoolBytes     int `json:"data_pool_bytes"`
}

// ConnectionInfo describes one open connection, and what it was granted.
type ConnectionInfo struct {
	Local  string `json:"local"`
	Remote string `json:"remote"`

	PacketSize     int `json:"packet_size"`      // the smaller metadata block
	MaxCalls       int `json:"max_calls"`        // in flight at once
	MaxStreams     int `json:"max_streams"`      // open at once
	MaxMessageSize int `json:"max_message_size"` // the smaller of the two ends'

	// The rest is set for rdma:// only.
	Receives      int    `json:"receives"`      // Sends that the peer may have on their way
	PeerReceives  int    `json:"peer_receives"` // and this end
	Device        string `json:"device,omitempty"`
	MTU           int    `json:"mtu,omitempty"`
	TOS           uint8  `json:"tos,omitempty"`
	SendWR        int    `json:"send_wr,omitempty"`
	SendSGE       int    `json:"send_sge,omitempty"`
	RecvWR        int    `json:"recv_wr,omitempty"` // of the shared receive queue
	RecvSGE       int    `json:"recv_sge,omitempty"`
	MaxInlineData int    `json:"max_inline_data,omitempty"`
	CQEntries     int    `json:"cq_entries,omitempty"` // of the shared CQ, at the start
}

func describe(l link.Info) ConnectionInfo {
	return ConnectionInfo{
		Local: l.Local, Remote: l.Remote, Receives: l.Receives, PeerReceives: l.PeerReceives, Device: l.Device, MTU: l.MTU, TOS: l.TOS,
		SendWR: l.SendWR, SendSGE: l.SendSGE, RecvWR: l.RecvWR, RecvSGE: l.RecvSGE, MaxInlineData: l.MaxInlineData, CQEntries: l.CQEntries,
	}
}

// A tally counts under a lock that the data path holds anyway, which costs far
// less than shared counters.
type tally struct {
	callsBegun, calls, errors, timeouts uint64
	streamsBegun, streams, streamErrors uint64
	messagesSent, messagesReceived      uint64
	bytesSent, bytesReceived            uint64
	reads, writes, poolStalls           uint64
}

func (t *tally) finishCall(code Code) {
	t.calls++
	if code != OK {
		t.errors++
	}
	if code == DeadlineExceeded {
		t.timeouts++
	}
}

func (t *tally) finishStream(code Code) {
	t.streams++
	if code != OK {
		t.streamErrors++
	}
}

// moveTo adds t to sum, and clears it.
func (t *tally) moveTo(sum *Stats) {
	sum.Calls += t.calls
	sum.Errors += t.errors
	sum.Timeouts += t.timeouts
	sum.InFlight += int(t.callsBegun - t.calls)
	sum.Streams += t.streams
	sum.StreamErrors += t.streamErrors
	sum.OpenStreams += int(t.streamsBegun - t.streams)
	sum.MessagesSent += t.messagesSent
	sum.MessagesReceived += t.messagesReceived
	sum.BytesSent += t.bytesSent
	sum.BytesReceived += t.bytesReceived
	sum.Reads += t.reads
	sum.Writes += t.writes
	sum.PoolStalls += t.poolStalls
	*t = tally{}
}

type counters struct {
	link            link.Counters
	panics          atomic.Uint64
	connectFailures atomic.Uint64

	mu  sync.Mutex
	sum Stats
}

func (c *counters) add(t *tally) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t.moveTo(&c.sum)
}

// refused counts a call that ended before it reached a connection.
func (c *counters) refused(code Code) {
	t := tally{callsBegun: 1}
	t.finishCall(code)
	c.add(&t)
}

func (c *counters) opened() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sum.Connects++
	c.sum.Connections++
}

func (c *counters) closed(failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sum.Connections--
	if failed {
		c.sum.ConnectionFailures++
	}
}

func (c *counters) snapshot() Stats {
	c.mu.Lock()
	stats := c.sum
	c.mu.Unlock()
	stats.Panics = c.panics.Load()
	stats.ConnectFailures = c.connectFailures.Load()
	stats.Sends = c.link.Sends.Load()
	stats.SendCompletions = c.link.SendCompletions.Load()
	stats.Polls = c.link.Polls.Load()
	stats.CreditStalls = c.link.CreditStalls.Load()
	return stats
}

func (s *Stats) addPools(owner link.Owner) {
	metadata, data := owner.PoolBytes()
	s.MetadataPoolBytes += metadata
	s.DataPoolBytes += data
}
