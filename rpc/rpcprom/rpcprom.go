// Package rpcprom exports the statistics of an rpc client or server to
// Prometheus. They are read when scraped, so calls cost nothing more.
package rpcprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/goverbs/goverbs/rpc"
)

// NewClientCollector returns a collector of metrics named goverbs_rpc_client_*.
// The labels, which may be nil, tell the clients of one registry apart.
func NewClientCollector(client *rpc.Client, labels prometheus.Labels) prometheus.Collector {
	return newCollector("client", client.Stats, labels)
}

// NewServerCollector returns a collector of metrics named goverbs_rpc_server_*.
// The labels, which may be nil, tell the servers of one registry apart.
func NewServerCollector(server *rpc.Server, labels prometheus.Labels) prometheus.Collector {
	return newCollector("server", server.Stats, labels)
}

type metric struct {
	name, help string
	kind       prometheus.ValueType
	value      float64
}

func counter(name string, value uint64, help string) metric {
	return metric{name + "_total", help, prometheus.CounterValue, float64(value)}
}

func gauge(name string, value int, help string) metric {
	return metric{name, help, prometheus.GaugeValue, float64(value)}
}

func metrics(s rpc.Stats) []metric {
	return []metric{
		counter("calls", s.Calls, "Calls that have ended, with or without an error."),
		counter("errors", s.Errors, "Calls that failed."),
		counter("timeouts", s.Timeouts, "Calls that failed because their deadline passed."),
		counter("panics", s.Panics, "Handlers that panicked."),
		gauge("calls_in_flight", s.InFlight, "Calls that have begun and not ended."),
		counter("streams", s.Streams, "Streams that have ended, with or without an error."),
		counter("stream_errors", s.StreamErrors, "Streams that failed."),
		gauge("open_streams", s.OpenStreams, "Streams that have begun and not ended."),
		counter("sent_messages", s.MessagesSent, "Messages sent on streams."),
		counter("received_messages", s.MessagesReceived, "Messages received on streams."),
		counter("sent_bytes", s.BytesSent, "Bytes of payload sent."),
		counter("received_bytes", s.BytesReceived, "Bytes of payload received."),
		gauge("connections", s.Connections, "Connections that are open."),
		counter("connects", s.Connects, "Connections made."),
		counter("connect_failures", s.ConnectFailures, "Attempts to connect that failed or were refused."),
		counter("connection_failures", s.ConnectionFailures, "Connections that an error ended."),
		counter("sends", s.Sends, "Packets sent, each with one message or several."),
		counter("send_completions", s.SendCompletions, "Sends that were signalled."),
		counter("reads", s.Reads, "RDMA Reads."),
		counter("writes", s.Writes, "RDMA Writes."),
		counter("polls", s.Polls, "Polls that found something for a connection."),
		counter("credit_stalls", s.CreditStalls, "Times that the peer had no receive left."),
		counter("pool_stalls", s.PoolStalls, "Times that a transfer got no data block."),
		gauge("metadata_pool_bytes", s.MetadataPoolBytes, "Bytes of the metadata pool that are held."),
		gauge("data_pool_bytes", s.DataPoolBytes, "Bytes of the data pool that are held."),
	}
}

type collector struct {
	stats func() rpc.Stats
	descs []*prometheus.Desc // in the order of metrics
}

func newCollector(end string, stats func() rpc.Stats, labels prometheus.Labels) *collector {
	c := &collector{stats: stats}
	for _, m := range metrics(rpc.Stats{}) {
		c.descs = append(c.descs, prometheus.NewDesc("goverbs_rpc_"+end+"_"+m.name, m.help, nil, labels))
	}
	return c
}

func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		descs <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for i, m := range metrics(c.stats()) {
		sample, err := prometheus.NewConstMetric(c.descs[i], m.kind, m.value)
		if err != nil {
			sample = prometheus.NewInvalidMetric(c.descs[i], err)
		}
		out <- sample
	}
}
