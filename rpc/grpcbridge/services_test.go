package grpcbridge_test

import (
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// One implementation serves a grpc.Server and a bridge side by side.
func TestHealthWatch(t *testing.T) {
	implementation := health.NewServer()
	s := service{also: func(r reflection.GRPCServer) { healthpb.RegisterHealthServer(r, implementation) }}
	var watches []healthpb.Health_WatchClient
	for _, conn := range []*grpc.ClientConn{overGRPC(t, s), overBridge(t, s)} {
		watches = append(watches, check.Must(healthpb.NewHealthClient(conn).Watch(t.Context(), &healthpb.HealthCheckRequest{Service: "disk"})))
	}
	allSee := func(want healthpb.HealthCheckResponse_ServingStatus) {
		for i, watch := range watches {
			if got := check.Must(watch.Recv()).GetStatus(); got != want {
				t.Errorf("watch %d saw %v, want %v", i, got, want)
			}
		}
	}
	allSee(healthpb.HealthCheckResponse_SERVICE_UNKNOWN)
	implementation.SetServingStatus("disk", healthpb.HealthCheckResponse_SERVING)
	allSee(healthpb.HealthCheckResponse_SERVING)
	implementation.Shutdown()
	allSee(healthpb.HealthCheckResponse_NOT_SERVING)
}

func TestReflection(t *testing.T) {
	overBoth(t, service{also: reflection.Register}, func(t *testing.T, conn *grpc.ClientConn) {
		stream := check.Must(reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context()))
		check.OK(t, stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
		var names []string
		for _, s := range check.Must(stream.Recv()).GetListServicesResponse().GetService() {
			names = append(names, s.GetName())
		}
		if !slices.Equal(names, []string{"grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection", "grpc.testing.TestService"}) {
			t.Errorf("the services are %q", names)
		}
		check.OK(t, stream.Send(&reflectionpb.ServerReflectionRequest{
			MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "grpc.testing.TestService"},
		}))
		if got := check.Must(stream.Recv()); len(got.GetFileDescriptorResponse().GetFileDescriptorProto()) == 0 {
			t.Errorf("the service's file is %v", got)
		}
	})
}
