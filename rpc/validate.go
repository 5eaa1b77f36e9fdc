package rpc

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/configfile"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	minConnBlocks = 7 // four receives, two spares and one to send from
	minSendWR     = 3
)

// A ConfigError is a setting with a senseless value.
type ConfigError struct {
	Key     string // the path within the "msg" block, such as "client.rpc_batch_size"
	Problem string // such as "is -1; it must be from 1 to 65535"
}

func (e *ConfigError) Error() string { return "msg." + e.Key + " " + e.Problem }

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
	v.within("server.max_calls_per_connection", c.Server.MaxCallsPerConnection, 1, wire.MaxCalls)
	v.within("server.max_streams_per_connection", c.Server.MaxStreamsPerConnection, 1, wire.MaxStreams)
	v.within("server.max_buffered_byte", c.Server.MaxBufferedBytes, 1, 1<<44)

	v.duration("rdma.resolve_timeout_us", c.RDMA.ResolveTimeout, time.Microsecond)
	v.duration("rdma.poll_cm_event_timeout_us", c.RDMA.CMEventTimeout, time.Microsecond)
	v.within("rdma.max_send_wr", c.RDMA.MaxSendWR, minSendWR, 1<<24)
	v.within("rdma.max_send_sge", c.RDMA.MaxSendSGE, 1, 1<<16)
	v.within("rdma.max_recv_wr", c.RDMA.MaxRecvWR, wire.MinReceives, 1<<24)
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
	if value < Duration(least) || value > Duration(wire.MaxTimeout) {
		v.add(key, "is %v; it must be from %v to 10 years", value, least)
	}
}

func (v *validator) endpoint(prefix string, e EndpointConfig) {
	v.within(prefix+"poll_cq_batch_size", e.PollBatchSize, 1, 1<<16)
	v.within(prefix+"metadata_memory_pool_capacity", e.MetadataPoolCapacity, minConnBlocks, 1<<30)
	v.within(prefix+"metadata_memory_pool_element_size_byte", e.MetadataBlockSize, wire.MinPacketSize, wire.MaxPacketSize)
	v.within(prefix+"data_memory_pool_capacity", e.DataPoolCapacity, 1, 1<<30)
	v.within(prefix+"data_memory_pool_element_size_byte", e.DataBlockSize, wire.MinPacketSize, 1<<30)
	v.within(prefix+"per_post_recv_num", e.Receives, wire.MinReceives, wire.MaxReceives)
	v.duration(prefix+"rpc_timeout_us", e.Timeout, time.Microsecond)
	v.within(prefix+"max_message_size_byte", e.MaxMessageSize, 1, wire.MaxMessageSize)
	v.duration(prefix+"keepalive_timeout_us", e.KeepaliveTimeout, minKeepalive)
	if e.ShmAccess != link.AccessUser && e.ShmAccess != link.AccessGroup && e.ShmAccess != link.AccessAll {
		v.add(prefix+"shm_access", `is %q; it must be "user", "group" or "all"`, e.ShmAccess)
	}
}
