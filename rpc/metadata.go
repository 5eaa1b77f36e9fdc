package rpc

import "context"

// Metadata is a set of keys and values that travels beside a request or a
// reply. Both may hold any bytes, and letter case is kept. The encoded form,
// four bytes more than each key and value, may take 64 KiB.
type Metadata map[string][]string

const maxMetadataSize = 64 << 10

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

// appendMetadata encodes md as pairs of strings, each led by a 16-bit length.
func appendMetadata(b []byte, md Metadata) ([]byte, *Error) {
	if len(md) == 0 {
		return b, nil
	}
	size := 0
	for key, values := range md {
		for _, value := range values {
			size += 4 + len(key) + len(value)
		}
	}
	if size > maxMetadataSize {
		return b, newError(InvalidArgument, "the metadata takes %d bytes, and the limit is %d", size, maxMetadataSize)
	}
	for key, values := range md {
		for _, value := range values {
			b = append(le.AppendUint16(b, uint16(len(key))), key...)
			b = append(le.AppendUint16(b, uint16(len(value))), value...)
		}
	}
	return b, nil
}

func parseMetadata(b []byte) (Metadata, error) {
	if len(b) == 0 {
		return nil, nil
	}
	md := Metadata{}
	for len(b) > 0 {
		var pair [2]string
		for i := range pair {
			if len(b) < 2 || len(b)-2 < int(le.Uint16(b)) {
				return nil, violation("metadata is cut short")
			}
			end := 2 + int(le.Uint16(b))
			pair[i], b = string(b[2:end]), b[end:]
		}
		md[pair[0]] = append(md[pair[0]], pair[1])
	}
	return md, nil
}
