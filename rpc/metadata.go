package rpc

import (
	"context"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// Metadata is a set of keys and values that travels beside a request or a
// reply. Both may hold any bytes, and letter case is kept. The encoded form,
// four bytes more than each key and value, may take 64 KiB.
type Metadata map[string][]string

// Get returns the first value of key, or "".
func (m Metadata) Get(key string) string {
	if values := m[key]; len(values) > 0 {
		return values[0]
	}
	return ""
}

type metadataKey struct{}

// WithMetadata returns a context whose calls carry md, unless their
// [Call.Metadata] is set. It replaces any metadata of ctx.
func WithMetadata(ctx context.Context, md Metadata) context.Context {
	return context.WithValue(ctx, metadataKey{}, md)
}

func appendMetadata(b []byte, md Metadata) ([]byte, *Error) {
	if size := wire.MetadataSize(md); size > wire.MaxMetadataSize {
		return b, newError(InvalidArgument, "the metadata takes %d bytes, and the limit is %d", size, wire.MaxMetadataSize)
	}
	return wire.AppendMetadata(b, md), nil
}
