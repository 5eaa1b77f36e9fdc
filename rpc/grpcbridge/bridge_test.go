package grpcbridge_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

func TestAMethodMustBeCalledAsItsKind(t *testing.T) {
	conn := overBridge(t, service{})
	err := conn.Invoke(t.Context(), testpb.TestService_FullDuplexCall_FullMethodName, &request{}, &reply{})
	wantStatus(t, err, codes.Unimplemented, "is a stream")
	stream := check.Must(conn.NewStream(t.Context(), &grpc.StreamDesc{}, testpb.TestService_UnaryCall_FullMethodName))
	wantStatus(t, stream.RecvMsg(&reply{}), codes.Unimplemented, "is a call")
}

func TestHandlerFailures(t *testing.T) {
	stub := testpb.NewTestServiceClient(overBridge(t, service{unary: func(_ context.Context, in *request) (*reply, error) {
		switch in.GetResponseSize() {
		case 0:
			panic("on purpose")
		case 1:
			return nil, rpc.Errorf(rpc.DataLoss, "rpc's own")
		case 2:
			return &reply{Username: "\xff"}, nil
		}
		return nil, check.Must(status.New(codes.Aborted, "wordy").WithDetails(&testpb.Payload{Body: make([]byte, 64<<10)})).Err()
	}}))
	for i, want := range []*status.Status{
		status.New(codes.Internal, "panicked"), status.New(codes.DataLoss, "rpc's own"),
		status.New(codes.Internal, "encoding the reply"), status.New(codes.Aborted, "wordy (grpcbridge: details and metadata were left out"),
	} {
		_, err := stub.UnaryCall(t.Context(), &request{ResponseSize: int32(i)})
		wantStatus(t, err, want.Code(), want.Message())
	}
}

func TestLostServerAndWaitForReady(t *testing.T) {
	server, url := serve(t, service{}, anyPort)
	client, conn := dial(t, url, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}},
		grpcbridge.ClientConfig{CallOptions: []grpc.CallOption{grpc.WaitForReady(true)}})
	call := func(ctx context.Context, options ...grpc.CallOption) error {
		_, err := testpb.NewTestServiceClient(conn).UnaryCall(ctx, &request{}, options...)
		return err
	}
	server.Close()
	// The first call may go out before the client knows.
	wantStatus(t, call(t.Context(), grpc.WaitForReady(false)), codes.Unavailable, "")
	err := call(t.Context(), grpc.WaitForReady(false))
	wantStatus(t, err, codes.Unavailable, "")
	if !errors.Is(err, rpc.ErrNotSent) {
		t.Errorf("%v doesn't match ErrNotSent", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	wantStatus(t, call(ctx), codes.DeadlineExceeded, "")

	failures, ended := client.Stats().ConnectFailures, make(chan error)
	go func() { ended <- call(t.Context()) }()
	check.Eventually(t, "two more attempts have failed", func() bool { return client.Stats().ConnectFailures >= failures+2 })
	serve(t, service{}, url)
	wantStatus(t, <-ended, codes.OK, "")

	conn.Close()
	err = call(t.Context())
	wantStatus(t, err, codes.Canceled, "closed")
	if !errors.Is(err, net.ErrClosed) || !errors.Is(err, rpc.ErrNotSent) {
		t.Errorf("a call after Close gave %v", err)
	}
	check.Must(client.Call(t.Context(), testpb.TestService_UnaryCall_FullMethodName, nil, nil))
}

// A plain rpc client sees the mapping that docs/guides/grpc.md specifies.
func TestVersion1OnTheWire(t *testing.T) {
	_, url := serve(t, service{unary: func(ctx context.Context, in *request) (*reply, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		failure := check.Must(status.New(codes.Aborted, "text").WithDetails(in.GetPayload()))
		if err := errors.Join(grpc.SetHeader(ctx, md), grpc.SetTrailer(ctx, md)); err != nil {
			return nil, err
		}
		return nil, failure.Err()
	}}, anyPort)
	client, _ := dial(t, url, rpc.Config{}, grpcbridge.ClientConfig{})
	call := rpc.Call{
		Method:   "/grpc.testing.TestService/UnaryCall",
		Request:  check.Must(proto.Marshal(&request{Payload: &testpb.Payload{Body: []byte("x")}})),
		Metadata: rpc.Metadata{"key": {"value"}, ":codec": {"proto"}, ":version": {"1"}},
	}
	const details = "\x08\x0a\x1a\x2f\x0a\x28type.googleapis.com/grpc.testing.Payload\x12\x03\x12\x01x"
	err := client.Do(t.Context(), &call)
	if md := call.ReplyMetadata; err == nil || err.Error() != "rpc: aborted: text" ||
		len(md) != 3 || md.Get("key") != "value" || md.Get(":t:key") != "value" || md.Get(":status") != details {
		t.Errorf("got %v with %q", err, md)
	}

	call.Request = []byte{0xff}
	if err := client.Do(t.Context(), &call); rpc.CodeOf(err) != rpc.Internal {
		t.Errorf("garbage gave %v", err)
	}
	call.Metadata[":version"] = []string{"2"}
	if err := client.Do(t.Context(), &call); rpc.CodeOf(err) != rpc.Unimplemented || !strings.Contains(err.Error(), `version "2"`) {
		t.Errorf("a later version gave %v", err)
	}
}
