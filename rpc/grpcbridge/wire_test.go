package grpcbridge

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// Whatever a server sends with an error, the stub sees a failure.
func FuzzDecodeStatus(f *testing.F) {
	f.Add(uint16(5), "")
	f.Add(uint16(0), "\x08\x00")
	f.Add(uint16(2), "\x08\x80\x80\x04\x1a\x03\x0a\x01x")
	f.Add(uint16(2), "\xff")
	f.Fuzz(func(t *testing.T, code uint16, details string) {
		err := decodeStatus(rpc.Metadata{statusKey: {details}}, &rpc.Error{Code: rpc.Code(code)})
		if st, ok := status.FromError(err); !ok || st.Code() == codes.OK {
			t.Errorf("got %v", err)
		}
	})
}
