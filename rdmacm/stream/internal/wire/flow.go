package wire

import (
	"errors"
	"fmt"
)

const (
	// Receives is how many receives each end keeps posted. Two are kept for
	// the messages that first say Finished and Closed, which so never wait.
	Receives   = 32
	maxCredits = Receives - 2

	// The last credit is spent only to return half of the peer's, so the two
	// ends can never both be out. Data leaves one more for a Control.
	creditsForControl = 2
	creditsForData    = 3
)

// Flow is one end's bookkeeping.
type Flow struct {
	Out Outbox
	In  Inbox

	credits int // the peer's receives that this end may use
	owed    int // receives posted again that the peer doesn't know of

	wanted, told, peer Flags // the endings
}

// NewFlow returns the state after the handshake. The limit is this end's own.
func NewFlow(staging, ring []byte, limit int, peer Hello) Flow {
	limit = min(limit, int(peer.Limit))
	peer.Ring.Size = min(peer.Ring.Size, uint32(limit))
	return Flow{
		Out:     Outbox{staging: staging, ring: peer.Ring},
		In:      Inbox{ring: ring[:min(len(ring), limit)], limit: limit},
		credits: maxCredits,
	}
}

// Finish ends the outgoing stream after the bytes already written.
func (f *Flow) Finish() { f.wanted |= Finished }

// Close is Finish, and also tells the peer to stop writing.
func (f *Flow) Close() { f.wanted |= Finished | Closed }

// Finished reports whether Finish or Close was called.
func (f *Flow) Finished() bool { return f.wanted&Finished != 0 }

// PeerFinished reports whether all of the peer's data has arrived.
func (f *Flow) PeerFinished() bool { return f.peer&Finished != 0 }

// PeerClosed reports whether the peer has stopped reading.
func (f *Flow) PeerClosed() bool { return f.peer&Closed != 0 }

// Drained reports whether Next has told the peer of all data and every ending.
func (f *Flow) Drained() bool {
	return f.Out.sent == f.Out.written && f.Out.silent == 0 && f.told == f.wanted
}

// Next returns a message that the caller must send, if there is one.
func (f *Flow) Next() (m Message, data Transfer, ok bool) {
	unsent := f.Out.sent < f.Out.written
	switch {
	case !unsent && f.told != f.wanted:
		f.told = f.wanted
		m = f.control()
	case f.credits >= creditsForData && f.Out.silent > 0,
		f.credits >= creditsForControl && (f.Out.canSwitch() || f.In.unsent.Size != 0):
		f.credits--
		m = f.control()
	case unsent && f.credits >= creditsForData:
		f.credits--
		data = f.Out.take()
		m = f.report(Message{Kind: Data, Length: uint32(data.Length)})
	case f.credits >= creditsForControl && f.In.shouldAnnounce(),
		f.credits > 0 && f.owed >= maxCredits/2:
		f.credits--
		m = f.control()
	case unsent:
		data = f.Out.take()
		f.Out.silent += uint32(data.Length)
		m = Message{Kind: SilentData}
	default:
		return m, data, false
	}
	return m, data, true
}

// control says all that there is to say.
func (f *Flow) control() Message {
	m := Message{Kind: Control, Flags: f.told, Length: f.Out.silent, Offer: f.In.unsent}
	f.Out.silent = 0
	f.In.unsent = Ring{}
	if f.Out.canSwitch() {
		f.Out.ring, f.Out.offer = f.Out.offer, Ring{}
		m.Flags |= Switched
	}
	return f.report(m)
}

// report adds what every message but SilentData says.
func (f *Flow) report(m Message) Message {
	m.Freed = f.In.announce()
	m.Credits = uint8(f.owed)
	f.owed = 0
	if f.Out.blocked() {
		m.Flags |= Blocked
	}
	return m
}

// Receive checks and records a message of the peer's. The caller posts its
// receive again before the next call of Next.
func (f *Flow) Receive(m Message) error {
	if err := f.check(&m); err != nil {
		return fmt.Errorf("%w: the peer %w", ErrProtocol, err)
	}
	if f.spendsCredit(&m) {
		f.owed++
	}
	f.credits += int(m.Credits)
	f.peer |= m.Flags & endings
	f.Out.peerFreed += uint64(m.Freed)
	if m.Offer.Size != 0 {
		f.Out.offer = m.Offer
	}
	f.In.received += uint64(m.Length)
	if m.Flags&Switched != 0 {
		f.In.switchRings()
	}
	if m.Flags&Blocked != 0 {
		f.In.peerBlocked = true
	}
	return nil
}

// spendsCredit is false for the first message with either ending.
func (f *Flow) spendsCredit(m *Message) bool { return m.Flags&endings&^f.peer == 0 }

func (f *Flow) check(m *Message) error {
	switch {
	case f.owed == maxCredits && f.spendsCredit(m):
		return errors.New("sent a message without a credit")
	case m.Length > 0 && f.PeerFinished():
		return errors.New("sent data after the end of its stream")
	case !f.In.hasRoom(m):
		return fmt.Errorf("sent %d bytes that the ring has no room for", m.Length)
	case f.credits+int(m.Credits) > maxCredits:
		return fmt.Errorf("returned %d credits, but holds %d", m.Credits, maxCredits-f.credits)
	case f.Out.peerFreed+uint64(m.Freed) > f.Out.sent:
		return fmt.Errorf("freed %d bytes, but holds %d", m.Freed, f.Out.sent-f.Out.peerFreed)
	case m.Flags&Switched != 0 && (!f.In.Offering() || f.In.unsent.Size != 0):
		return errors.New("switched to a ring that was not offered")
	case m.Offer.Size == 0:
	case f.Out.offer.Size != 0:
		return errors.New("offered a ring before the last was taken")
	case m.Offer.Size < MinRing || int(m.Offer.Size) > f.In.limit:
		return fmt.Errorf("offered a ring of %d bytes, outside %d to %d", m.Offer.Size, MinRing, f.In.limit)
	}
	return nil
}
