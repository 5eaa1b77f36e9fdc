package rpc

import (
	"io"
	"iter"
	"sync"

	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// Messages turns a stream's Recv into a sequence for range. It stops at the
// stream's clean end, and after yielding any other error:
//
//	for message, err := range rpc.Messages(stream.Recv) {
func Messages[T any](recv func() (T, error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for {
			message, err := recv()
			if err == io.EOF || !yield(message, err) || err != nil { //nolint:errorlint // only a bare one is a clean end
				return
			}
		}
	}
}

// A stream is what both ends of one have. Its connection's lock guards it.
type stream struct {
	conn               *conn
	id                 wire.ID
	readable, writable sync.Cond

	sending    sync.Mutex // held for a whole Send; it comes before the connection's
	hasSent    bool       // guarded by that
	sendWindow wire.SendWindow
	out        *outbound
	inPlace    bool // see outbound
	blocked    bool // it is in conn.blocked
	hasTurn    bool // it may send one message though there is no room
	sendErr    error

	receiveWindow wire.ReceiveWindow
	items         pool.Queue[item]
	recvErr       error // follows the items
}

// An item is a message that waits for the reader.
type item struct {
	data      []byte
	in        *inbound // in place of data, if it is large
	requested bool
}

func (it *item) whole() bool { return it.in == nil || it.in.missing == 0 }
func (it *item) asks() bool  { return it.in != nil && it.in.Flags&wire.Asks != 0 }

func (st *stream) init(c *conn, id wire.ID) {
	st.conn, st.id = c, id
	st.readable.L, st.writable.L = c.mu, c.mu
	st.sendWindow = wire.NewSendWindow(c.peerWindow)
	st.receiveWindow = wire.NewReceiveWindow(c.endpoint.hello.StreamWindow)
}

func (st *stream) Send(message []byte) error {
	c := st.conn
	if len(message) > c.info.MaxMessageSize {
		return tooLarge("message", len(message), c.info.MaxMessageSize).unsent()
	}
	st.sending.Lock()
	c.mu.Lock()
	err := st.sendLocked(wire.KindItem, nil, message)
	if err == nil {
		c.tally.messagesSent++
		c.tally.bytesSent += uint64(len(message))
	}
	c.mu.Unlock()
	st.sending.Unlock()
	return err
}

// sendLocked returns once the message's memory is the caller's again.
func (st *stream) sendLocked(kind wire.Kind, head, payload []byte) error {
	c := st.conn
	st.hasSent = true
	m := wire.Message{Kind: kind, ID: st.id}
	for st.sendErr == nil && !st.admitLocked(&m, len(payload)) {
		st.writable.Wait()
	}
	if st.sendErr != nil {
		return st.sendErr
	}
	st.hasTurn = false
	o := c.packLocked(&m, head, payload)
	if o == nil {
		c.sendSoonLocked()
		return nil
	}
	use := &usage{ended: st.writable.Broadcast}
	o.inPlace, o.use = st.inPlace, use
	o.done = st.writable.Broadcast
	st.out = o
	if m.Flags&wire.Asks == 0 {
		c.startLocked(o)
	}
	c.sendLocked()
	for !o.finished && !o.dropped || use.holds > 0 {
		st.writable.Wait()
	}
	st.out = nil
	if !o.finished {
		return st.sendErr
	}
	return nil
}

// admitLocked tells whether a message may be packed now, and charges for it.
func (st *stream) admitLocked(m *wire.Message, size int) bool {
	c := st.conn
	switch {
	case !st.hasTurn && !c.hasRoomLocked():
		if !st.blocked {
			st.blocked = true
			c.blocked = append(c.blocked, st)
		}
		c.sendSoonLocked()
		return false
	case m.Kind != wire.KindItem || st.sendWindow.Take(size):
		return true
	case st.sendWindow.MustAsk(size):
		m.Flags = wire.Asks | wire.PayloadFollows
		return true
	}
	return false
}

func (st *stream) proceedLocked() {
	if o := st.out; o != nil && !o.started && !o.dropped {
		st.conn.startLocked(o)
	}
}

func (st *stream) growLocked(count int) error {
	st.writable.Broadcast()
	return st.sendWindow.Grow(count)
}

// stopSendingLocked fails the present Send and all later ones. It tells whether
// a message was cut off.
func (st *stream) stopSendingLocked(err error) (cut bool) {
	if st.sendErr == nil {
		st.sendErr = err
	}
	if o := st.out; o != nil && !o.finished {
		cut = o.unsent()
		st.conn.dropLocked(o)
	}
	st.writable.Broadcast()
	return cut
}

// itemLocked queues a message: its data, or its inbound.
func (st *stream) itemLocked(m *wire.Message, data []byte, in *inbound) error {
	if m.HeadSize > 0 || m.Flags&wire.Asks != 0 && in == nil {
		return wire.Violation("an item with a head, or one that asks for nothing")
	}
	if m.Flags&wire.Asks == 0 {
		if err := st.receiveWindow.Arrive(int(m.Size)); err != nil {
			return err
		}
	}
	st.items.Push(item{data: data, in: in})
	st.readable.Broadcast()
	return nil
}

func (st *stream) Recv() ([]byte, error) {
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	for st.items.Len() == 0 || !st.items.At(0).whole() {
		if st.items.Len() == 0 && st.recvErr != nil {
			return nil, st.recvErr
		}
		if st.items.Len() > 0 && st.items.At(0).asks() && !st.items.At(0).requested {
			st.items.At(0).requested = true
			c.role.requestLocked(st.items.At(0).in)
		}
		st.readable.Wait()
	}
	it := st.items.Pop()
	if it.in != nil {
		it.data = it.in.payload
	}
	c.tally.messagesReceived++
	c.tally.bytesReceived += uint64(len(it.data))
	if it.asks() || st.recvErr != nil {
		return it.data, nil
	}
	if count := st.receiveWindow.Read(len(it.data)); count > 0 {
		c.signalLocked(wire.Signal{Kind: wire.KindWindow, ID: st.id, Count: count})
		c.sendLocked()
	}
	return it.data, nil
}
