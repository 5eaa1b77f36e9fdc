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
	return Signal{Kind: f.Kind(), ID: f.ID(), Code: le.Uint16(f.header[2:]), Count: int(le.Uint32(f.header[12:]))}
}

// Append encodes s.
func (s Signal) Append(b []byte) []byte {
	return appendHeader(b, s.Kind, 0, s.Code, s.ID, 0, uint32(s.Count), 0)
}
