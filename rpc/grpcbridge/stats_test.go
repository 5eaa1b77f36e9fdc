package grpcbridge_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

type (
	connTag struct{}
	callTag struct{}
)

// A tracer works as OpenTelemetry's handlers do: the client's adds metadata
// when it tags a call, and the server's reads that.
type tracer struct {
	client bool
	mu     sync.Mutex
	events []string
}

func (r *tracer) log(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, fmt.Sprintf(format, args...))
}

// take waits for an event, and returns those so far.
func (r *tracer) take(t *testing.T, last string) (events []string) {
	t.Helper()
	check.Eventually(t, last, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		events, r.events = append(events, r.events...), nil
		return slices.Contains(events, last)
	})
	return events
}

func (r *tracer) TagConn(ctx context.Context, info *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, connTag{}, info.RemoteAddr.Network())
}

func (r *tracer) HandleConn(ctx context.Context, event stats.ConnStats) {
	r.log("%T %v %v", event, event.IsClient(), ctx.Value(connTag{}))
}

func (r *tracer) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	if r.client {
		ctx = metadata.AppendToOutgoingContext(ctx, "trace", "7")
	}
	return context.WithValue(ctx, callTag{}, fmt.Sprint(*info, metadata.ValueFromIncomingContext(ctx, "trace"), ctx.Value(connTag{})))
}

func (r *tracer) HandleRPC(ctx context.Context, event stats.RPCStats) {
	var details []any
	switch e := event.(type) {
	case *stats.Begin:
		details = []any{e.FailFast, e.IsClientStream, e.IsServerStream, e.BeginTime.IsZero()}
	case *stats.InHeader:
		details = []any{e.FullMethod, e.Header["trace"], e.RemoteAddr != nil}
	case *stats.OutHeader:
		details = []any{e.FullMethod, e.Header["trace"], e.RemoteAddr != nil}
	case *stats.InPayload:
		details = []any{fmt.Sprintf("%T", e.Payload), e.Length, e.CompressedLength}
	case *stats.OutPayload:
		details = []any{fmt.Sprintf("%T", e.Payload), e.Length, e.CompressedLength}
	case *stats.InTrailer:
		details = []any{e.Trailer["trace"]}
	case *stats.OutTrailer:
		details = []any{e.Trailer["trace"]}
	case *stats.End:
		details = []any{e.Error, e.EndTime.Before(e.BeginTime)}
		defer r.log("ended")
	}
	r.log("%T %v %v %v", event, event.IsClient(), ctx.Value(callTag{}), details)
}

// trace returns what the handlers of both ends see of some calls and streams.
func trace(t *testing.T, connect func(*testing.T, service) *grpc.ClientConn) (events [][]string) {
	client, server := &tracer{client: true}, &tracer{}
	answer := func(ctx context.Context, size int) error {
		if ctx.Value(callTag{}) == nil {
			t.Error("the handler's context lacks the tag")
		}
		if size == 0 {
			return status.Error(codes.NotFound, "empty")
		}
		return errors.Join(grpc.SetHeader(ctx, metadata.Pairs("trace", "header")), grpc.SetTrailer(ctx, metadata.Pairs("trace", "trailer")))
	}
	var s service
	s.unary = func(ctx context.Context, in *request) (*reply, error) {
		return &reply{Username: "name"}, answer(ctx, len(in.GetPayload().GetBody()))
	}
	s.duplex = func(stream duplexStream) error {
		if err := answer(stream.Context(), len(check.Must(stream.Recv()).GetPayload().GetBody())); err != nil {
			return err
		}
		return stream.Send(&streamReply{})
	}
	s.client.StatsHandlers, s.server.StatsHandlers = []stats.Handler{client}, []stats.Handler{server}
	conn := connect(t, s)
	record := func() {
		// gRPC's client reports some events from another goroutine, in no fixed
		// order, and this one only if the call had to wait for the connection.
		unordered := slices.DeleteFunc(client.take(t, "ended"), func(e string) bool { return strings.Contains(e, "DelayedPick") })
		slices.Sort(unordered)
		events = append(events, unordered, server.take(t, "ended"))
	}
	stub := testpb.NewTestServiceClient(conn)
	for _, size := range []int{100, 0} {
		_, _ = stub.UnaryCall(t.Context(), &request{Payload: sized(size).GetPayload()})
		record()
		stream := check.Must(stub.FullDuplexCall(t.Context()))
		check.OK(t, stream.Send(sized(size)))
		_, _ = drain(stream)
		record()
	}
	conn.Close()
	return append(events, client.take(t, "*stats.ConnEnd true tcp"))
}

func TestStatsHandlersSeeWhatGRPCShowsThem(t *testing.T) {
	if diff := cmp.Diff(trace(t, overGRPC), trace(t, overBridge)); diff != "" {
		t.Errorf("-gRPC +bridge:\n%s", diff)
	}
}

func TestStatsHandlersSeeAPanicAndTheConnectionsEnd(t *testing.T) {
	server := &tracer{}
	s := service{duplex: func(duplexStream) error { panic("on purpose") }}
	s.server.StatsHandlers = []stats.Handler{server}
	_, url := serve(t, s, anyPort)
	client, conn := dial(t, url, rpc.Config{}, s.client)
	_, err := drain(check.Must(testpb.NewTestServiceClient(conn).FullDuplexCall(t.Context())))
	wantStatus(t, err, codes.Internal, "panicked")
	if events := server.take(t, "ended"); !strings.Contains(events[len(events)-2], "panicked") {
		t.Errorf("the events are %q", events)
	}
	client.Close()
	server.take(t, "*stats.ConnEnd false tcp")
}
