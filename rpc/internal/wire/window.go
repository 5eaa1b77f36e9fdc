package wire

// itemOverhead is charged for each Item, so that empty ones are bounded too.
const itemOverhead = 64

// A SendWindow bounds the bytes of a stream that wait for its reader.
type SendWindow struct{ size, free int }

// NewSendWindow takes the window of the peer's hello.
func NewSendWindow(size int) SendWindow { return SendWindow{size: size, free: size} }

// Take charges for an Item if it fits.
func (w *SendWindow) Take(itemSize int) bool {
	if itemSize+itemOverhead > w.free {
		return false
	}
	w.free -= itemSize + itemOverhead
	return true
}

// MustAsk tells whether an Item that doesn't fit is too large to wait for room.
// One that asks is not charged, and moves once the reader is ready for it.
func (w *SendWindow) MustAsk(itemSize int) bool { return itemSize+itemOverhead > w.size/2 }

// Grow takes the count of a Window frame.
func (w *SendWindow) Grow(count int) error {
	w.free += count
	if w.free > w.size {
		return Violation("a stream's window grew beyond its size")
	}
	return nil
}

// A ReceiveWindow is the reader's side of a [SendWindow].
type ReceiveWindow struct {
	size int
	used int // and not yet reported
	read int // of those
}

// NewReceiveWindow takes the window of this end's hello.
func NewReceiveWindow(size int) ReceiveWindow { return ReceiveWindow{size: size} }

// Arrive charges for an Item that did not ask.
func (w *ReceiveWindow) Arrive(itemSize int) error {
	w.used += itemSize + itemOverhead
	if w.used > w.size {
		return Violation("a stream was sent more than its window")
	}
	return nil
}

// Read records that the reader took such an Item. If that makes a Window frame
// due, it returns the count.
func (w *ReceiveWindow) Read(itemSize int) (count int) {
	w.read += itemSize + itemOverhead
	if w.read < w.size/4 {
		return 0
	}
	count, w.read = w.read, 0
	w.used -= count
	return count
}
