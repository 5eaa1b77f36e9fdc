package wire

// A ring grows by this factor, and not while as many as maxRetired earlier ones
// wait to be read, which bounds the memory that a peer can tie up.
const (
	growth     = 4
	maxRetired = 4
)

// Inbox is the incoming direction. Byte n of the stream is at n modulo the size
// of the ring that was in use when it was sent.
//
// The peer writes at most one ring's size ahead of the bytes that it knows to
// be read. So a ring may be offered again while it still holds unread bytes.
type Inbox struct {
	ring    []byte
	retired []retiredRing // earlier rings with unread bytes, oldest first
	limit   int

	next   []byte // the ring that was offered, until the peer has switched
	unsent Ring   // that offer, until a Control has carried it

	received, consumed, announced uint64
	peerBlocked                   bool
}

type retiredRing struct {
	ring []byte
	end  uint64
}

// Readable returns the bytes to read next.
func (in *Inbox) Readable() []byte {
	if len(in.retired) > 0 {
		return piece(in.retired[0].ring, in.consumed, in.retired[0].end)
	}
	return piece(in.ring, in.consumed, in.received)
}

// Consumed frees the first n bytes of what Readable returned.
func (in *Inbox) Consumed(n int) {
	in.consumed += uint64(n)
	if len(in.retired) > 0 && in.consumed == in.retired[0].end {
		in.retired[0] = retiredRing{}
		in.retired = in.retired[1:]
	}
}

// Received counts all bytes so far.
func (in *Inbox) Received() uint64 { return in.received }

// Unread counts the bytes that wait for the reader.
func (in *Inbox) Unread() int { return int(in.received - in.consumed) }

// WantedSize returns the size of the ring to offer if the peer has filled this
// one and a larger is allowed. Otherwise it returns 0.
func (in *Inbox) WantedSize() int {
	if !in.peerBlocked || in.Offering() || len(in.ring) >= in.limit || len(in.retired) >= maxRetired {
		return 0
	}
	return min(growth*len(in.ring), in.limit)
}

// ForgetBlocked makes WantedSize 0 until the peer fills the ring again.
func (in *Inbox) ForgetBlocked() { in.peerBlocked = false }

// Offer asks the peer to write to other memory, of which it uses no more than
// the limit. No other offer may be open.
func (in *Inbox) Offer(memory []byte, key uint32, addr uint64) {
	in.next = memory[:min(len(memory), in.limit)]
	in.unsent = Ring{Size: uint32(len(in.next)), Key: key, Addr: addr}
}

// Offering reports whether an offer is open. Once it isn't, the peer has left
// the old ring. Its memory is still read, but needs no registration.
func (in *Inbox) Offering() bool { return in.next != nil }

func (in *Inbox) switchRings() {
	lastEnd := in.consumed
	if len(in.retired) > 0 {
		lastEnd = in.retired[len(in.retired)-1].end
	}
	if in.received > lastEnd {
		in.retired = append(in.retired, retiredRing{in.ring, in.received})
	}
	in.ring, in.next = in.next, nil
	in.peerBlocked = false
}

// shouldAnnounce reports whether the freed bytes are worth a message of their
// own: they are many, and the peer has half of the ring or less left to fill.
func (in *Inbox) shouldAnnounce() bool {
	size := uint64(len(in.ring))
	return in.consumed-in.announced >= min(size/4, maxPiece) && in.received-in.announced >= size/2
}

func (in *Inbox) announce() uint32 {
	freed := min(in.consumed-in.announced, maxFreed)
	in.announced += freed
	return uint32(freed)
}

func (in *Inbox) hasRoom(m *Message) bool {
	size, n := uint64(len(in.ring)), uint64(m.Length)
	if m.Kind == Data && in.received%size+n > size {
		return false
	}
	return n == 0 || in.received+n <= in.announced+size
}
