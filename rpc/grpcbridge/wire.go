package grpcbridge

// How gRPC's metadata and status map to a call; docs/guides/grpc.md specifies it.

import (
	"errors"
	"math"
	"net"
	"net/netip"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/rpc"
)

// Keys that begin with a colon are the bridge's: gRPC lets no user send one.
const (
	reservedPrefix = ":"
	versionKey     = ":version" // absent in version 1
	codecKey       = ":codec"   // absent for proto
	statusKey      = ":status"
	trailerPrefix  = ":t:"
)

// maxMetadataSize is the limit that [rpc.Metadata] states.
const maxMetadataSize = 64 << 10

// addMetadata adds the pairs of md to wire, with a prefix to each key. It
// refuses what gRPC refuses, so that a service can move between the two.
func addMetadata(wire rpc.Metadata, prefix string, md metadata.MD) (rpc.Metadata, error) {
	for key, values := range md {
		if strings.HasPrefix(key, reservedPrefix) {
			continue
		}
		key = strings.ToLower(key)
		if key == "" || strings.Trim(key, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" {
			return wire, status.Errorf(codes.Internal, "grpcbridge: the metadata key %q must consist of letters, digits and -_.", key)
		}
		for _, value := range values {
			if !strings.HasSuffix(key, "-bin") && strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				return wire, status.Errorf(codes.Internal, "grpcbridge: a value of the metadata key %q is not printable ASCII; end the key in -bin", key)
			}
		}
		wire = add(wire, prefix+key, values...)
	}
	return wire, nil
}

func add(wire rpc.Metadata, key string, values ...string) rpc.Metadata {
	if wire == nil {
		wire = rpc.Metadata{}
	}
	wire[key] = append(wire[key], values...)
	return wire
}

func merge(wire, other rpc.Metadata) rpc.Metadata {
	for key, values := range other {
		wire = add(wire, key, values...)
	}
	return wire
}

func metadataSize(wire rpc.Metadata) (size int) {
	for key, values := range wire {
		for _, value := range values {
			size += 4 + len(key) + len(value)
		}
	}
	return size
}

func checkSize(wire rpc.Metadata) error {
	if size := metadataSize(wire); size > maxMetadataSize {
		return status.Errorf(codes.Internal, "grpcbridge: the metadata takes %d bytes, and the limit is %d", size, maxMetadataSize)
	}
	return nil
}

// headerOf returns a copy of the pairs that are not the bridge's.
func headerOf(wire rpc.Metadata) metadata.MD {
	header := make(metadata.MD, len(wire))
	for key, values := range wire {
		if !strings.HasPrefix(key, reservedPrefix) {
			header.Append(key, values...)
		}
	}
	return header
}

func hasHeader(wire rpc.Metadata) bool {
	for key := range wire {
		if !strings.HasPrefix(key, reservedPrefix) {
			return true
		}
	}
	return false
}

func trailerOf(wire rpc.Metadata) metadata.MD {
	trailer := metadata.MD{}
	for key, values := range wire {
		if name, ok := strings.CutPrefix(key, trailerPrefix); ok {
			trailer.Append(name, values...)
		}
	}
	return trailer
}

// statusOf gives the status of a handler's error, or of a failed call.
func statusOf(err error) *status.Status {
	if st, ok := status.FromError(err); ok && st.Code() != codes.OK {
		return st
	}
	if e, ok := err.(*rpc.Error); ok { //nolint:errorlint // the words of a wrapper are kept
		return status.New(codes.Code(rpc.CodeOf(e)), e.Message)
	}
	return status.New(codes.Code(rpc.CodeOf(err)), err.Error())
}

// encodeStatus returns st as an error of rpc, and adds to wire what that can't
// hold.
func encodeStatus(wire rpc.Metadata, st *status.Status) (rpc.Metadata, *rpc.Error) {
	failure := &rpc.Error{Code: rpc.Code(st.Code()), Message: st.Message()}
	whole := st.Proto()
	if st.Code() > math.MaxUint16 {
		failure.Code = rpc.Unknown
	} else if len(whole.GetDetails()) == 0 {
		return wire, failure
	}
	whole.Message = ""
	data, err := proto.Marshal(whole)
	if err != nil {
		failure.Message += " (grpcbridge: its details can't be encoded: " + err.Error() + ")"
		return wire, failure
	}
	return add(wire, statusKey, string(data)), failure
}

// decodeStatus returns the error that a stub gives for a failed call.
func decodeStatus(wire rpc.Metadata, err error) error {
	st := statusOf(err)
	if data := wire.Get(statusKey); data != "" {
		var whole spb.Status
		if proto.Unmarshal([]byte(data), &whole) != nil || whole.GetCode() == int32(codes.OK) {
			st = status.Newf(codes.Internal, "grpcbridge: the details of this error are malformed: %v", err)
		} else {
			whole.Message = st.Message()
			st = status.FromProto(&whole)
		}
	}
	return &callError{status: st, cause: err}
}

// A callError is a gRPC status that still matches such as [rpc.ErrNotSent].
type callError struct {
	status *status.Status
	cause  error
}

func (e *callError) Error() string              { return e.status.String() }
func (e *callError) GRPCStatus() *status.Status { return e.status }
func (e *callError) Is(target error) bool       { return errors.Is(e.status.Err(), target) }
func (e *callError) Unwrap() error              { return e.cause }

// addrOf uses the types of address that code written for gRPC expects.
func addrOf(address string) net.Addr {
	if ip, err := netip.ParseAddrPort(address); err == nil {
		return net.TCPAddrFromAddrPort(ip)
	}
	return &net.UnixAddr{Net: "unix", Name: address}
}
