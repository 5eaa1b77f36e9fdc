package rpc

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
)

// Config holds the settings of a [Client] or a [Server]. Its JSON form is the
// "msg" block of an application's configuration file. A field left at zero
// takes its default, and the two ends of a connection need not agree.
type Config struct {
	Client ClientConfig `json:"client"`
	Server ServerConfig `json:"server"`
	RDMA   RDMAConfig   `json:"rdma"`

	// Logger receives connection events and handlers' panics. The default is
	// [slog.Default]; routine events have the level Debug.
	Logger *slog.Logger `json:"-"`
}

// EndpointConfig holds the settings that clients and servers both have. The
// pools are registered memory, which only rdma:// has. Their capacities are
// budgets: memory is taken as it is needed. A Server has pools of its own, and
// the Clients of a process that have equal settings share theirs.
type EndpointConfig struct {
	// PollBatchSize is the number of completions taken in one poll. Default 32.
	PollBatchSize int `json:"poll_cq_batch_size"`
	// MetadataPoolCapacity is the number of blocks for Sends and receives; at
	// least 7. Default 16384.
	MetadataPoolCapacity int `json:"metadata_memory_pool_capacity"`
	// MetadataBlockSize is the size of those blocks in bytes. A message that
	// fits one at both ends is sent whole. The default, 9216, has room for a
	// payload of 8 KiB.
	MetadataBlockSize int `json:"metadata_memory_pool_element_size_byte"`
	// DataPoolCapacity is the number of blocks for RDMA Reads and Writes. Default 16384.
	DataPoolCapacity int `json:"data_memory_pool_capacity"`
	// DataBlockSize is the size of those blocks in bytes. Default 8192.
	DataBlockSize int `json:"data_memory_pool_element_size_byte"`
	// Receives is how many packets a connection's peer may have on their way.
	// At least as many shared receives are posted, if memory allows. Default 32.
	Receives int `json:"per_post_recv_num"`
	// Timeout is, for a client, the deadline of a call whose context has none.
	// For a server it bounds the handler of such a call, and how long a client
	// may leave a transfer without progress. Default 30 s.
	Timeout Duration `json:"rpc_timeout_us"`
	// MaxMessageSize bounds a request or a reply, in bytes. The smaller value
	// of the two ends applies. Default 64 MiB, at most 1 GiB.
	MaxMessageSize int `json:"max_message_size_byte"`
	// KeepaliveTimeout is how long a peer may stay silent, although it was
	// pinged, before its connection is closed. Default 10 s, at least 100 ms.
	KeepaliveTimeout Duration `json:"keepalive_timeout_us"`
	// ShmAccess says who may be at the other end of shm://: "user", "group" or
	// "all". To connect two users, set it at both ends. Default "user".
	ShmAccess string `json:"shm_access"`
}

// ClientConfig holds the settings of a [Client].
type ClientConfig struct {
	EndpointConfig

	// MaxCalls bounds the calls in flight; further ones wait. Default 1024.
	MaxCalls int `json:"rpc_batch_size"`
	// Connections is the number of connections (queue pairs) over which calls
	// are spread. Default 1.
	Connections int `json:"connections"`
	// Source is the local IP address to connect from. By default the routing
	// table chooses.
	Source string `json:"source_address"`

	// Interceptors wrap every call, the first outermost.
	Interceptors []ClientInterceptor `json:"-"`
	// StreamInterceptors do the same for streams.
	StreamInterceptors []StreamClientInterceptor `json:"-"`
}

// ServerConfig holds the settings of a [Server].
type ServerConfig struct {
	EndpointConfig

	// ListenBacklog bounds the RDMA connection requests that wait to be
	// accepted. Default 1024.
	ListenBacklog int `json:"listen_backlog"`
	// MaxConnections bounds the connections; further ones are refused.
	// Default 65536.
	MaxConnections int `json:"max_connections"`
	// MaxHandlers bounds the handlers of calls that run at once. Default 4096.
	MaxHandlers int `json:"max_handlers"`
	// MaxCallsPerConnection bounds the calls that one connection may have in
	// flight; further ones wait in the client. Default 1024.
	MaxCallsPerConnection int `json:"max_calls_per_connection"`
	// MaxStreamsPerConnection bounds the streams that one connection may have
	// open; further ones wait in the client. Default 256.
	MaxStreamsPerConnection int `json:"max_streams_per_connection"`
	// MaxBufferedBytes bounds the memory that holds large requests, and again
	// that of large replies. Further requests wait in the client, and further
	// handlers wait to start. A larger message goes alone. Default 512 MiB.
	MaxBufferedBytes int `json:"max_buffered_byte"`

	// Interceptors wrap every handler, the first outermost.
	Interceptors []ServerInterceptor `json:"-"`
	// StreamInterceptors do the same for streams, which Interceptors don't see.
	StreamInterceptors []StreamServerInterceptor `json:"-"`
}

// RDMAConfig holds the settings of the rdma:// transport. Queue sizes beyond
// what the device offers are clamped; [ConnectionInfo] tells what was granted.
// CMEventTimeout and the two retry settings apply to every transport, and Spin
// to shm:// as well.
type RDMAConfig struct {
	// ResolveTimeout bounds one address or route resolution. One that times
	// out is tried again within the dial's deadline. Default 2 s.
	ResolveTimeout Duration `json:"resolve_timeout_us"`
	// CMEventTimeout bounds one wait for the peer while connecting. Default 5 s.
	CMEventTimeout Duration `json:"poll_cm_event_timeout_us"`
	// MaxSendWR bounds the send queue. Default 4096.
	MaxSendWR int `json:"max_send_wr"`
	// MaxSendSGE is the scatter/gather length of the send queue. Default 1.
	MaxSendSGE int `json:"max_send_sge"`
	// MaxRecvWR bounds a shared receive queue, and so the receives posted.
	// Default 8192.
	MaxRecvWR int `json:"max_recv_wr"`
	// MaxRecvSGE is the scatter/gather length of the receive queue. Default 1.
	MaxRecvSGE int `json:"max_recv_sge"`
	// MaxInlineData is the longest Send that is copied into the work request.
	// Nil means 128; zero, none.
	MaxInlineData *int `json:"max_inline_data"`
	// CQEntries is the least size of a poller's completion queue, which is
	// always large enough for its connections. Default 64.
	CQEntries int `json:"cq_num_entries"`
	// SignalAll asks for a completion of every Send.
	SignalAll bool `json:"qp_sig_all"`
	// Device, Port and GIDIndex choose the local address. By default the
	// address chooses them.
	Device   string `json:"rdma_device_name"`
	Port     int    `json:"rdma_device_port"`
	GIDIndex *int   `json:"rdma_gid_index,omitempty"`
	// ConnectRetries is how often a failed attempt to connect or reconnect is
	// repeated before the calls that wait for it fail. Nil means 5.
	ConnectRetries *int `json:"connect_max_retry"`
	// ConnectRetryInterval is the pause before the first repeat. It doubles
	// with each further one, up to 5 s. Default 50 ms.
	ConnectRetryInterval Duration `json:"connect_retry_interval_us"`
	// ACKTimeout is how long the device waits before it sends a packet again,
	// which it does six times. It is rounded up to 4.096 µs times a power of
	// two. Default 268 ms.
	ACKTimeout Duration `json:"ack_timeout_us"`
	// TOS is the IP type-of-service byte of the packets, which chooses their
	// traffic class. A server that sets none answers in its client's class.
	TOS uint8 `json:"tos"`
	// ServiceLevel is the InfiniBand service level of the packets, 0 to 15.
	ServiceLevel uint8 `json:"service_level"`
	// Spin is how long a wait polls before it sleeps. Negative means never.
	// Zero leaves it to the link: 50 µs for a card, 2 ms for Soft-RoCE, and
	// 250 µs for shm://.
	Spin Duration `json:"spin_us,omitempty"`
}

// WithDefaults returns the settings in effect: c with each zero field replaced
// by its default.
func (c Config) WithDefaults() Config {
	c.Logger = cmp.Or(c.Logger, slog.Default())

	client := &c.Client
	client.setDefaults()
	client.MaxCalls = cmp.Or(client.MaxCalls, 1024)
	client.Connections = cmp.Or(client.Connections, 1)

	server := &c.Server
	server.setDefaults()
	server.ListenBacklog = cmp.Or(server.ListenBacklog, 1024)
	server.MaxConnections = cmp.Or(server.MaxConnections, 65536)
	server.MaxHandlers = cmp.Or(server.MaxHandlers, 4096)
	server.MaxCallsPerConnection = cmp.Or(server.MaxCallsPerConnection, 1024)
	server.MaxStreamsPerConnection = cmp.Or(server.MaxStreamsPerConnection, 256)
	server.MaxBufferedBytes = cmp.Or(server.MaxBufferedBytes, 512<<20)

	rdma := &c.RDMA
	rdma.ResolveTimeout = cmp.Or(rdma.ResolveTimeout, Duration(2*time.Second))
	rdma.CMEventTimeout = cmp.Or(rdma.CMEventTimeout, Duration(5*time.Second))
	rdma.MaxSendWR = cmp.Or(rdma.MaxSendWR, 4096)
	rdma.MaxSendSGE = cmp.Or(rdma.MaxSendSGE, 1)
	rdma.MaxRecvWR = cmp.Or(rdma.MaxRecvWR, 8192)
	rdma.MaxRecvSGE = cmp.Or(rdma.MaxRecvSGE, 1)
	rdma.MaxInlineData = cmp.Or(rdma.MaxInlineData, new(128))
	rdma.CQEntries = cmp.Or(rdma.CQEntries, 64)
	rdma.ConnectRetries = cmp.Or(rdma.ConnectRetries, new(5))
	rdma.ConnectRetryInterval = cmp.Or(rdma.ConnectRetryInterval, Duration(50*time.Millisecond))
	rdma.ACKTimeout = cmp.Or(rdma.ACKTimeout, Duration(268*time.Millisecond))
	return c
}

func (e *EndpointConfig) setDefaults() {
	e.PollBatchSize = cmp.Or(e.PollBatchSize, 32)
	e.MetadataPoolCapacity = cmp.Or(e.MetadataPoolCapacity, 16384)
	e.MetadataBlockSize = cmp.Or(e.MetadataBlockSize, 9216)
	e.DataPoolCapacity = cmp.Or(e.DataPoolCapacity, 16384)
	e.DataBlockSize = cmp.Or(e.DataBlockSize, 8192)
	e.Receives = cmp.Or(e.Receives, 32)
	e.Timeout = cmp.Or(e.Timeout, Duration(30*time.Second))
	e.MaxMessageSize = cmp.Or(e.MaxMessageSize, 64<<20)
	e.KeepaliveTimeout = cmp.Or(e.KeepaliveTimeout, Duration(10*time.Second))
	e.ShmAccess = cmp.Or(e.ShmAccess, link.AccessUser)
}
