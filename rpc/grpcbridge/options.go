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
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// callSettings are the options that act before a call.
type callSettings struct {
	codec               codec
	codecName           string
	credentials         credentials.PerRPCCredentials
	maxSend, maxReceive int
	waitForReady        bool
}

func readOptions(options []grpc.CallOption) (s callSettings, err error) {
	s.maxSend, s.maxReceive = math.MaxInt, math.MaxInt
	var forcedName string
	for _, option := range options {
		switch o := option.(type) {
		case grpc.ContentSubtypeCallOption:
			s.codecName = o.ContentSubtype
		case grpc.ForceCodecCallOption:
			s.codec, forcedName = codecV1{o.Codec}, o.Codec.Name()
		case grpc.ForceCodecV2CallOption:
			s.codec, forcedName = codecV2{o.CodecV2}, o.CodecV2.Name()
		case grpc.CustomCodecCallOption:
			s.codec, forcedName = codecV1{o.Codec}, ""
		case grpc.PerRPCCredsCallOption:
			s.credentials = o.Creds
		case grpc.MaxSendMsgSizeCallOption:
			s.maxSend = o.MaxSendMsgSize
		case grpc.MaxRecvMsgSizeCallOption:
			s.maxReceive = o.MaxRecvMsgSize
		case grpc.FailFastCallOption:
			s.waitForReady = !o.FailFast
		}
	}
	if s.codecName == "" {
		s.codecName = strings.ToLower(forcedName)
	}
	if s.codec == nil {
		s.codec, err = registeredCodec(s.codecName)
	}
	return s, err
}

func (s *callSettings) requestMetadata(ctx context.Context, remote, method string) (rpc.Metadata, error) {
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	wire, err := addMetadata(rpc.Metadata{}, "", outgoing) // nil would stand for that of rpc.WithMetadata
	if err != nil {
		return nil, err
	}
	if s.codecName != "" {
		wire = add(wire, codecKey, s.codecName)
	}
	if s.credentials == nil {
		return wire, nil
	}
	if s.credentials.RequireTransportSecurity() {
		return nil, status.Error(codes.Unauthenticated, "grpcbridge: these credentials require transport security, and rpc does not encrypt; "+
			"run gRPC with TLS over rdmacm/stream")
	}
	pairs, err := s.credentials.GetRequestMetadata(ctx, "https://"+remote+path.Dir(method))
	if err != nil {
		if _, ok := status.FromError(err); ok {
			return nil, err
		}
		return nil, status.Errorf(codes.Unauthenticated, "grpcbridge: getting the call's credentials: %v", err)
	}
	return addMetadata(wire, "", metadata.New(pairs))
}

// report serves the options that act after a call.
func (b *bridge) report(options []grpc.CallOption, wire rpc.Metadata, err error) {
	for _, option := range options {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr, _ = splitReplyMetadata(wire)
		case grpc.TrailerCallOption:
			_, *o.TrailerAddr = splitReplyMetadata(wire)
		case grpc.PeerCallOption:
			*o.PeerAddr = *peerAt(b.remote)
		}
	}
	for _, option := range options {
		if o, ok := option.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
}
