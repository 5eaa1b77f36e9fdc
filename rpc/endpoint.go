package rpc

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// An endpoint is what the connections of one Client or Server share.
type endpoint struct {
	EndpointConfig
	rdma     RDMAConfig
	log      *slog.Logger
	counters counters
	memory   registry // Buffers or Regions
	hello    wire.Hello

	// stallTimeout is how long a peer may leave a transfer without progress.
	stallTimeout time.Duration
	// pingAfter is how many keepalive checks a peer may be silent for, unasked.
	pingAfter int
}

func (e *endpoint) init(own EndpointConfig, cfg Config) {
	e.EndpointConfig = own
	e.rdma = cfg.RDMA
	e.log = cfg.Logger
	e.hello = wire.Hello{PacketSize: own.MetadataBlockSize, MaxMessage: own.MaxMessageSize}
}

func (e *endpoint) linkSettings(source netip.Addr, backlog int) link.Settings {
	r := &e.rdma
	return link.Settings{
		Sharing: link.Sharing{
			PollBatch: e.PollBatchSize, Spin: time.Duration(r.Spin), Receives: e.Receives,
			MetadataBlocks: e.MetadataPoolCapacity, MetadataBlockSize: e.MetadataBlockSize,
			DataBlocks: e.DataPoolCapacity, DataBlockSize: e.DataBlockSize,
			MaxSendWR: r.MaxSendWR, MaxSendSGE: r.MaxSendSGE, MaxRecvWR: r.MaxRecvWR, MaxRecvSGE: r.MaxRecvSGE,
			MaxInline: *r.MaxInlineData, CQEntries: r.CQEntries, SignalAll: r.SignalAll,
		},
		Source: source, Device: r.Device, DevicePort: r.Port, GIDIndex: r.GIDIndex, TOS: r.TOS, ServiceLevel: r.ServiceLevel,
		ResolveTimeout: time.Duration(r.ResolveTimeout), EventTimeout: time.Duration(r.CMEventTimeout),
		ACKTimeout: time.Duration(r.ACKTimeout), Backlog: backlog, ShmAccess: e.ShmAccess,
	}
}
