package wire

// A Signal is a frame that carries no data.
type Signal struct {
	Kind  Kind
	ID    ID
	Code  uint16 // Cancel: why
	Count int    // Release: Offers; Window: bytes
}

// Signal decodes a frame of one of the kinds from Release on.
func (f *Frame) Signal() Signal {
	return Signal{Kind: f.Kind(), ID: f.ID(), Code: f.header.at2(), Count: int(f.header.at12())}
}

// Append encodes s.
func (s Signal) Append(b []byte) []byte {
	return newHeader(s.Kind, 0, s.Code, s.ID, 0, uint32(s.Count), 0).append(b)
}
