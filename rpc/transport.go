package rpc

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"
)

// A transport carries calls for one URL scheme. Those that move packets are
// a linkTransport and share the engine; one that moves whole calls implements
// these interfaces itself, and runs handlers through an invocation.
type transport interface {
	dial(ctx context.Context, client *Client, address string) (caller, error)
	// listen starts serving at address.
	listen(ctx context.Context, server *Server, address string) (acceptor, error)
}

// A caller is the client's side of a transport.
type caller interface {
	// do makes a call that Client.prepare has accepted: call.head holds its
	// method and metadata, and call.deadline is set, by the default if
	// call.defaultTimeout. It fills in Reply and ReplyMetadata, and counts the
	// call.
	do(ctx context.Context, call *Call) *Error
	connections() []ConnectionInfo
	// close fails all calls, present and future, with errClientClosed.
	close() error
}

// An acceptor is the server's side of a transport.
type acceptor interface {
	address() string
	// wait blocks until the acceptor has stopped, and says why if it failed.
	wait() error
	// close stops accepting. Sessions go on.
	close() error
}

// A session is a transport's state that Shutdown must wait for. It is entered
// with Server.join, and left with Server.leave once its resources are free.
// Neither method may block.
type session interface {
	// drain refuses new calls, and ends the session once the others are done.
	drain()
	// abort cancels all calls and ends the session.
	abort()
	// report adds what is not yet counted to the server's counters, and
	// describes the connections.
	report() []ConnectionInfo
}

var transports = map[string]transport{
	"rdma": linkTransport{rdmaNetwork{}},
	"tcp":  linkTransport{tcpNetwork{}},
}

func parseURL(url string) (t transport, scheme, address string, err error) {
	scheme, address, _ = strings.Cut(url, "://")
	scheme, address = strings.ToLower(scheme), strings.TrimSuffix(address, "/")
	if t = transports[scheme]; t == nil || address == "" {
		schemes := strings.Join(slices.Sorted(maps.Keys(transports)), "://, ")
		return nil, "", "", fmt.Errorf("%w %q: want one of %s://, followed by an address", ErrBadURL, url, schemes)
	}
	return t, scheme, address, nil
}

// An endpoint is what the connections of one Client or Server share.
type endpoint struct {
	EndpointConfig
	rdma         RDMAConfig
	log          *slog.Logger
	counters     counters
	metadataPool budget
	dataPool     budget

	// stallTimeout is how long a peer may leave a transfer without progress.
	stallTimeout time.Duration
}

func (e *endpoint) init(own EndpointConfig, cfg Config, stallTimeout Duration) {
	e.EndpointConfig, e.rdma, e.log = own, cfg.RDMA, cfg.Logger
	e.metadataPool.capacity = own.MetadataPoolCapacity
	e.dataPool.capacity = own.DataPoolCapacity
	e.stallTimeout = time.Duration(stallTimeout)
}
