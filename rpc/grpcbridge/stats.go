package grpcbridge

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/goverbs/goverbs/rpc"
)

type statsHandlers []stats.Handler

// followConn reports the beginning of a connection, and its end once open has
// ended. It returns a context with the handlers' tags.
func (handlers statsHandlers) followConn(open context.Context, p *peer.Peer, client bool) context.Context {
	tags := peer.NewContext(context.WithoutCancel(open), p)
	for _, h := range handlers {
		tags = h.TagConn(tags, &stats.ConnTagInfo{RemoteAddr: p.Addr, LocalAddr: p.LocalAddr})
	}
	for _, h := range handlers {
		h.HandleConn(tags, &stats.ConnBegin{Client: client})
	}
	context.AfterFunc(open, func() {
		for _, h := range handlers {
			h.HandleConn(tags, &stats.ConnEnd{Client: client})
		}
	})
	return tags
}

func (handlers statsHandlers) tagRPC(ctx context.Context, method string, client, failFast bool) *observer {
	for _, h := range handlers {
		ctx = h.TagRPC(ctx, &stats.RPCTagInfo{FullMethodName: method, FailFast: failFast})
	}
	return &observer{handlers: handlers, ctx: ctx, client: client, began: time.Now()}
}

// An observer reports the events of one call or stream to the stats handlers.
// The methods that follow begin do nothing if it is nil.
type observer struct {
	handlers statsHandlers
	ctx      context.Context // with their tags
	client   bool
	began    time.Time
}

func (o *observer) handle(event stats.RPCStats) {
	for _, h := range o.handlers {
		h.HandleRPC(o.ctx, event)
	}
}

func (o *observer) begin(desc *grpc.StreamDesc, failFast bool) {
	o.handle(&stats.Begin{
		Client: o.client, BeginTime: o.began, FailFast: failFast,
		IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams,
	})
}

func (o *observer) sent(message any, size int) {
	if o != nil {
		o.handle(&stats.OutPayload{Client: o.client, Payload: message, Length: size, CompressedLength: size, WireLength: size, SentTime: time.Now()})
	}
}

func (o *observer) received(message any, size int) {
	if o != nil {
		o.handle(&stats.InPayload{Client: o.client, Payload: message, Length: size, CompressedLength: size, WireLength: size, RecvTime: time.Now()})
	}
}

func (o *observer) sentHeader(wire rpc.Metadata) {
	if o != nil {
		o.handle(&stats.OutHeader{Header: headerOf(wire)})
	}
}

func (o *observer) sentTrailer(wire rpc.Metadata) {
	if o != nil {
		o.handle(&stats.OutTrailer{Trailer: trailerOf(wire)})
	}
}

func (o *observer) receivedHeader(wire rpc.Metadata) {
	if o != nil {
		o.handle(&stats.InHeader{Client: true, Header: headerOf(wire)})
	}
}

// receivedTrailer reports nothing for a call that the client gave up or never sent.
func (o *observer) receivedTrailer(wire rpc.Metadata, outcome error) {
	if o != nil && o.ctx.Err() == nil && !errors.Is(outcome, rpc.ErrNotSent) {
		o.handle(&stats.InTrailer{Client: true, Trailer: trailerOf(wire)})
	}
}

func (o *observer) end(trailer rpc.Metadata, err error) {
	if o != nil {
		o.handle(&stats.End{Client: o.client, BeginTime: o.began, EndTime: time.Now(), Trailer: trailerOf(trailer), Error: err})
	}
}
