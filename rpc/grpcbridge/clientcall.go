package grpcbridge

import (
	"context"
	"math"
	"path"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// A clientCall is what unary calls and streams share: their call options, and
// the steps that those and the stats handlers take part in.
type clientCall struct {
	bridge   *bridge
	method   string
	options  []grpc.CallOption
	observer *observer // nil without stats handlers

	codec               codec
	codecName           string
	credentials         credentials.PerRPCCredentials
	maxSend, maxReceive int
	waitForReady        bool
}

// begin returns the call's context, as the stats handlers have tagged it, and
// its metadata. Whether or not it fails, end must follow.
func (c *clientCall) begin(ctx context.Context, desc *grpc.StreamDesc) (context.Context, rpc.Metadata, error) {
	if err := c.readOptions(); err != nil {
		return ctx, nil, err
	}
	var server *peer.Peer
	if handlers := c.bridge.handlers; len(handlers) > 0 {
		server = c.bridge.peer()
		c.observer = handlers.tagRPC(peer.NewContext(ctx, server), c.method, true, !c.waitForReady)
		c.observer.begin(desc, !c.waitForReady)
		ctx = c.observer.ctx
	}
	wire, err := c.requestMetadata(ctx)
	if err == nil && c.observer != nil {
		c.observer.handle(&stats.OutHeader{
			Client: true, FullMethod: c.method, Header: headerOf(wire), RemoteAddr: server.Addr, LocalAddr: server.LocalAddr,
		})
	}
	return ctx, wire, err
}

func (c *clientCall) readOptions() (err error) {
	c.maxSend, c.maxReceive = math.MaxInt, math.MaxInt
	var forcedName string
	for _, option := range c.options {
		switch o := option.(type) {
		case grpc.ContentSubtypeCallOption:
			c.codecName = o.ContentSubtype
		case grpc.ForceCodecCallOption:
			c.codec, forcedName = codecV1{o.Codec}, o.Codec.Name()
		case grpc.ForceCodecV2CallOption:
			c.codec, forcedName = codecV2{o.CodecV2}, o.CodecV2.Name()
		case grpc.CustomCodecCallOption:
			c.codec, forcedName = codecV1{o.Codec}, ""
		case grpc.PerRPCCredsCallOption:
			c.credentials = o.Creds
		case grpc.MaxSendMsgSizeCallOption:
			c.maxSend = o.MaxSendMsgSize
		case grpc.MaxRecvMsgSizeCallOption:
			c.maxReceive = o.MaxRecvMsgSize
		case grpc.FailFastCallOption:
			c.waitForReady = !o.FailFast
		}
	}
	if c.codecName == "" {
		c.codecName = strings.ToLower(forcedName)
	}
	if c.codec == nil {
		c.codec, err = codecNamed(c.codecName)
	}
	return err
}

func (c *clientCall) requestMetadata(ctx context.Context) (rpc.Metadata, error) {
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	wire, err := addMetadata(rpc.Metadata{}, "", outgoing) // nil would stand for that of rpc.WithMetadata
	if err != nil {
		return nil, err
	}
	if c.codecName != "" {
		wire = add(wire, codecKey, c.codecName)
	}
	if c.credentials != nil {
		if wire, err = c.addCredentials(ctx, wire); err != nil {
			return nil, err
		}
	}
	return wire, checkSize(wire)
}

func (c *clientCall) addCredentials(ctx context.Context, wire rpc.Metadata) (rpc.Metadata, error) {
	if c.credentials.RequireTransportSecurity() {
		return nil, status.Error(codes.Unauthenticated, "grpcbridge: these credentials require transport security, and rpc does not encrypt; "+
			"run gRPC with TLS over rdmacm/stream")
	}
	ctx = credentials.NewContextWithRequestInfo(ctx, credentials.RequestInfo{Method: c.method})
	pairs, err := c.credentials.GetRequestMetadata(ctx, "https://"+c.bridge.peer().Addr.String()+path.Dir(c.method))
	if err == nil {
		return addMetadata(wire, "", metadata.New(pairs))
	}
	switch status.Code(err) {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
		// gRPC keeps these codes for services.
	default:
		if _, ok := status.FromError(err); ok {
			return nil, err
		}
	}
	return nil, status.Errorf(codes.Internal, "grpcbridge: getting the call's credentials: %v", err)
}

func (c *clientCall) encode(message any) ([]byte, error) {
	data, err := encode(c.codec, "request", message, newBuffer)
	if err == nil && len(data) > c.maxSend {
		return nil, status.Errorf(codes.ResourceExhausted, "grpcbridge: the request has %d bytes, and MaxCallSendMsgSize allows %d", len(data), c.maxSend)
	}
	return data, err
}

func (c *clientCall) decode(data []byte, message any) error {
	if len(data) > c.maxReceive {
		return status.Errorf(codes.ResourceExhausted, "grpcbridge: the reply has %d bytes, and MaxCallRecvMsgSize allows %d", len(data), c.maxReceive)
	}
	if err := decode(c.codec, "reply", data, message); err != nil {
		return err
	}
	c.observer.received(message, len(data))
	return nil
}

// end reports the call's outcome to the stats handlers and the call options.
func (c *clientCall) end(header, trailer rpc.Metadata, err error) {
	c.observer.end(trailer, err)
	for _, option := range c.options {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = headerOf(header)
		case grpc.TrailerCallOption:
			*o.TrailerAddr = trailerOf(trailer)
		case grpc.PeerCallOption:
			*o.PeerAddr = *c.bridge.peer()
		}
	}
	for _, option := range c.options {
		if o, ok := option.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
}
