package wire

// A Decoder cuts a connection's bytes into frames, however they are split.
//
// A Data frame is passed on in as many pieces as it arrives in, so bulk bytes
// are not copied here. Any other frame that is split is put together first.
type Decoder struct {
	// PacketSize bounds every frame but Data.
	PacketSize int

	frame   Frame
	header  [HeaderSize]byte // one that is split
	got     int              // bytes of it
	missing int              // bytes of the body
	partial []byte
}

// Next takes bytes from the start of b, and returns the rest. The frame is nil
// if more bytes are needed, and is otherwise valid until the next call.
func (d *Decoder) Next(b []byte) (f *Frame, rest []byte, err error) {
	f = &d.frame
	if d.got == 0 && len(b) >= HeaderSize {
		f.header.parse((*[HeaderSize]byte)(b))
		if end := HeaderSize + f.bodySize(); end <= len(b) && end <= d.PacketSize {
			f.Body = b[HeaderSize:end]
			return f, b[end:], nil
		}
	}
	return d.nextPart(b)
}

// nextPart is Next for a frame that is split, or too long.
func (d *Decoder) nextPart(b []byte) (f *Frame, rest []byte, err error) {
	f = &d.frame
	if d.got < HeaderSize {
		n := copy(d.header[d.got:], b)
		d.got, b = d.got+n, b[n:]
		if d.got < HeaderSize {
			return nil, nil, nil
		}
		f.header.parse(&d.header)
		d.missing = f.bodySize()
		if d.missing > d.PacketSize-HeaderSize && f.Kind() != KindData {
			return nil, nil, Violation("a frame of %d bytes, where %d were agreed", HeaderSize+d.missing, d.PacketSize)
		}
	}
	n := min(len(b), d.missing)
	f.Body, rest = b[:n], b[n:]
	d.missing -= n
	if d.missing == 0 {
		d.got = 0
	}
	switch {
	case d.missing == 0 && len(d.partial) == 0:
		return f, rest, nil
	case n == 0:
		return nil, nil, nil
	case f.Kind() == KindData:
		return f, rest, nil
	}
	d.partial = append(d.partial, f.Body...)
	if d.missing > 0 {
		return nil, nil, nil
	}
	f.Body, d.partial = d.partial, d.partial[:0]
	return f, rest, nil
}

// Trim frees the memory that isn't in use.
func (d *Decoder) Trim() {
	d.frame.Body = nil
	if len(d.partial) == 0 {
		d.partial = nil
	}
}
