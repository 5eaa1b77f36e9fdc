package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"reflect"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/configfile"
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

// EndpointConfig holds the settings that clients and servers both have. Pool
// capacities are budgets for a whole Client or Server: memory is taken as it
// is needed.
type EndpointConfig struct {
	// PollBatchSize is the number of completions taken in one poll. Default 32.
	PollBatchSize int `json:"poll_cq_batch_size"`
	// MetadataPoolCapacity is the number of blocks for Sends and receives.
	// A connection needs at least 7. Default 16384.
	MetadataPoolCapacity int `json:"metadata_memory_pool_capacity"`
	// MetadataBlockSize is the size of those blocks in bytes. A message that
	// fits one at both ends travels in a Send. The default, 9216, has room for
	// a payload of 8 KiB or two of 4 KiB, and for seven blocks in 64 KiB.
	MetadataBlockSize int `json:"metadata_memory_pool_element_size_byte"`
	// DataPoolCapacity is the number of blocks for RDMA Reads. Default 16384.
	DataPoolCapacity int `json:"data_memory_pool_capacity"`
	// DataBlockSize is the size of those blocks in bytes. Default 8192.
	DataBlockSize int `json:"data_memory_pool_element_size_byte"`
	// Receives is the number of receives that each connection keeps posted,
	// while the metadata pool allows. Default 32.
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
}

// ServerConfig holds the settings of a [Server].
type ServerConfig struct {
	EndpointConfig

	// ListenBacklog bounds the RDMA connection requests that wait to be
	// accepted. Default 1024.
	ListenBacklog int `json:"listen_backlog"`
	// MaxConnections bounds the connections; further ones are refused.
	// Default 1024.
	MaxConnections int `json:"max_connections"`
	// MaxHandlers bounds the handlers that run at once. Default 4096.
	MaxHandlers int `json:"max_handlers"`
	// MaxCallsPerConnection bounds the calls that one connection may have in
	// flight; further ones wait in the client. Default 1024.
	MaxCallsPerConnection int `json:"max_calls_per_connection"`
	// MaxBufferedBytes bounds the memory that holds large requests, beyond a
	// small allowance for each connection; further ones wait in the client.
	// A request larger than this is taken in alone. Default 512 MiB.
	MaxBufferedBytes int `json:"max_buffered_byte"`

	// Interceptors wrap every handler, the first outermost.
	Interceptors []ServerInterceptor `json:"-"`
}

// RDMAConfig holds the settings of the rdma:// transport. Queue sizes beyond
// what the device offers are clamped; [ConnectionInfo] tells what was granted.
// CMEventTimeout and the two retry settings apply to tcp:// as well.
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
	// MaxRecvWR bounds the receive queue, and so the receives posted.
	// Default 8192.
	MaxRecvWR int `json:"max_recv_wr"`
	// MaxRecvSGE is the scatter/gather length of the receive queue. Default 1.
	MaxRecvSGE int `json:"max_recv_sge"`
	// MaxInlineData is the longest Send that is copied into the work request.
	// Nil means 128; zero, none.
	MaxInlineData *int `json:"max_inline_data"`
	// CQEntries is the least size of a connection's completion queue, which is
	// always large enough for both work queues. Default 64.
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
	// Zero leaves it to the device: 50 µs for a card, and 2 ms for Soft-RoCE.
	Spin Duration `json:"spin_us,omitempty"`
}

// A Duration is a [time.Duration] whose JSON form is whole microseconds.
type Duration time.Duration

// String formats d as [time.Duration] does.
func (d Duration) String() string { return time.Duration(d).String() }

// MarshalJSON implements [json.Marshaler].
func (d Duration) MarshalJSON() ([]byte, error) {
	return json.Marshal(time.Duration(d).Microseconds())
}

// UnmarshalJSON implements [json.Unmarshaler].
func (d *Duration) UnmarshalJSON(data []byte) error {
	micros := time.Duration(*d).Microseconds()
	if err := json.Unmarshal(data, &micros); err != nil {
		return err
	}
	if micros > math.MaxInt64/1000 || micros < math.MinInt64/1000 {
		return &json.UnmarshalTypeError{Value: "number " + string(data), Type: reflect.TypeFor[Duration]()}
	}
	*d = Duration(micros * 1000)
	return nil
}

// A ConfigError is a setting with a senseless value.
type ConfigError struct {
	Key     string // the path within the "msg" block, such as "client.rpc_batch_size"
	Problem string // such as "is -1; it must be from 1 to 65535"
}

func (e *ConfigError) Error() string { return "msg." + e.Key + " " + e.Problem }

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
	server.MaxConnections = cmp.Or(server.MaxConnections, 1024)
	server.MaxHandlers = cmp.Or(server.MaxHandlers, 4096)
	server.MaxCallsPerConnection = cmp.Or(server.MaxCallsPerConnection, 1024)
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
}

// Validate reports every senseless setting, each as a [*ConfigError], joined
// by [errors.Join]. [Dial] and [NewServer] call it.
func (c Config) Validate() error {
	var errs []error
	for _, p := range c.problems() {
		errs = append(errs, &ConfigError{Key: p.Key, Problem: p.Text})
	}
	return errors.Join(errs...)
}

func (c Config) problems() []configfile.Problem {
	c = c.WithDefaults()
	var v validator

	v.endpoint("client.", c.Client.EndpointConfig)
	v.within("client.rpc_batch_size", c.Client.MaxCalls, 1, 1<<20)
	v.within("client.connections", c.Client.Connections, 1, 1024)
	if len(v) == 0 {
		n := c.Client.Connections
		if c.Client.MaxCalls < n {
			v.add("client.rpc_batch_size", "is %d; it must be at least client.connections, which is %d", c.Client.MaxCalls, n)
		}
		if c.Client.MetadataPoolCapacity < n*minConnBlocks {
			v.add("client.metadata_memory_pool_capacity", "is %d; %d connections need at least %d", c.Client.MetadataPoolCapacity, n, n*minConnBlocks)
		}
	}
	if _, err := netip.ParseAddr(c.Client.Source); err != nil && c.Client.Source != "" {
		v.add("client.source_address", "is %q; it must be an IP address", c.Client.Source)
	}

	v.endpoint("server.", c.Server.EndpointConfig)
	v.within("server.listen_backlog", c.Server.ListenBacklog, 1, 1<<20)
	v.within("server.max_connections", c.Server.MaxConnections, 1, 1<<20)
	v.within("server.max_handlers", c.Server.MaxHandlers, 1, 1<<24)
	v.within("server.max_calls_per_connection", c.Server.MaxCallsPerConnection, 1, maxSlots)
	v.within("server.max_buffered_byte", c.Server.MaxBufferedBytes, 1, 1<<44)

	v.duration("rdma.resolve_timeout_us", c.RDMA.ResolveTimeout, time.Microsecond)
	v.duration("rdma.poll_cm_event_timeout_us", c.RDMA.CMEventTimeout, time.Microsecond)
	v.within("rdma.max_send_wr", c.RDMA.MaxSendWR, minSendBlocks+1, 1<<24)
	v.within("rdma.max_send_sge", c.RDMA.MaxSendSGE, 1, 1<<16)
	v.within("rdma.max_recv_wr", c.RDMA.MaxRecvWR, minReceives, 1<<24)
	v.within("rdma.max_recv_sge", c.RDMA.MaxRecvSGE, 1, 1<<16)
	v.within("rdma.max_inline_data", *c.RDMA.MaxInlineData, 0, 1<<20)
	v.within("rdma.cq_num_entries", c.RDMA.CQEntries, 1, 1<<24)
	v.within("rdma.rdma_device_port", c.RDMA.Port, 0, 255)
	if c.RDMA.GIDIndex != nil {
		v.within("rdma.rdma_gid_index", *c.RDMA.GIDIndex, 0, 1<<16)
	}
	v.within("rdma.connect_max_retry", *c.RDMA.ConnectRetries, 0, math.MaxInt32)
	v.duration("rdma.connect_retry_interval_us", c.RDMA.ConnectRetryInterval, time.Microsecond)
	v.duration("rdma.ack_timeout_us", c.RDMA.ACKTimeout, time.Microsecond)
	v.within("rdma.service_level", int(c.RDMA.ServiceLevel), 0, 15)
	if c.RDMA.Spin > Duration(10*time.Millisecond) {
		v.add("rdma.spin_us", "is %v; it must be at most 10ms", c.RDMA.Spin)
	}
	return v
}

type validator []configfile.Problem

func (v *validator) add(key, format string, args ...any) {
	*v = append(*v, configfile.Problem{Key: key, Text: fmt.Sprintf(format, args...)})
}

func (v *validator) within(key string, value, least, most int) {
	if value < least || value > most {
		v.add(key, "is %d; it must be from %d to %d", value, least, most)
	}
}

func (v *validator) duration(key string, value Duration, least time.Duration) {
	if value < Duration(least) || value > Duration(maxTimeout) {
		v.add(key, "is %v; it must be from %v to 10 years", value, least)
	}
}

func (v *validator) endpoint(prefix string, e EndpointConfig) {
	v.within(prefix+"poll_cq_batch_size", e.PollBatchSize, 1, 1<<16)
	v.within(prefix+"metadata_memory_pool_capacity", e.MetadataPoolCapacity, minConnBlocks, 1<<30)
	v.within(prefix+"metadata_memory_pool_element_size_byte", e.MetadataBlockSize, minBlockSize, maxBlockSize)
	v.within(prefix+"data_memory_pool_capacity", e.DataPoolCapacity, 1, 1<<30)
	v.within(prefix+"data_memory_pool_element_size_byte", e.DataBlockSize, minBlockSize, 1<<30)
	v.within(prefix+"per_post_recv_num", e.Receives, minReceives, maxReceives)
	v.duration(prefix+"rpc_timeout_us", e.Timeout, time.Microsecond)
	v.within(prefix+"max_message_size_byte", e.MaxMessageSize, 1, maxMessageSize)
	v.duration(prefix+"keepalive_timeout_us", e.KeepaliveTimeout, minKeepalive)
}
