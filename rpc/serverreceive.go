package rpc

// What a server does with a client's frames.

import (
	"bytes"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

func (c *serverConn) messageLocked(m *wire.Message, body []byte) error {
	head, payload := m.Split(body)
	if !m.Within(c.info.MaxMessageSize) {
		return m.Violation()
	}
	if m.Kind == wire.KindItem {
		return c.itemLocked(m, payload)
	}
	if m.Kind != wire.KindRequest {
		return unexpected(m.Kind)
	}
	call, err := c.occupyLocked(m)
	switch {
	case err != nil:
		return err
	case c.draining:
		c.refuseLocked(call, Unavailable, errDrained.Error())
		return nil
	case !m.Whole():
		return c.beginRequestLocked(call, m, head)
	}
	if err := c.resolveLocked(call, head, int(m.MethodSize), len(payload)); err != nil {
		return err
	}
	copy(call.invocation.Payload, payload)
	c.arrivedLocked(call)
	return nil
}

func (c *serverConn) occupyLocked(m *wire.Message) (*serverCall, error) {
	i, isStream := m.ID.Slot(), m.Flags&wire.OpensStream != 0
	switch {
	case i >= c.info.MaxCalls+c.info.MaxStreams || isStream && c.streams == c.info.MaxStreams || !isStream && c.calls == c.info.MaxCalls:
		return nil, wire.Violation("slot %d, beside %d calls and %d streams", i, c.calls, c.streams)
	case m.MethodSize == 0 || m.MethodSize > wire.MaxMethodSize || uint32(m.MethodSize) > m.HeadSize:
		return nil, wire.Violation("a method's name of %d bytes", m.MethodSize)
	case isStream && m.Size > 0:
		return nil, wire.Violation("a stream that opens with a payload")
	}
	for i >= len(c.slots) {
		c.slots = append(c.slots, nil)
	}
	call := c.slots[i]
	if call == nil {
		call = c.newCall()
		c.slots[i] = call
	} else if call.state != callFree {
		return nil, wire.Violation("slot %d is in use", i)
	}
	call.id, call.state = m.ID, callReceiving
	call.flags, call.replyFlags = m.Flags, 0
	call.canceled = OK
	call.deadline = c.nowLocked().add(m.Timeout)
	if isStream {
		c.streams++
		c.tally.streamsBegun++
	} else {
		c.calls++
		c.tally.callsBegun++
	}
	return call, nil
}

func (c *serverConn) newCall() *serverCall {
	call := new(serverCall)
	call.runAlone = func() { c.runAlone(call) }
	return call
}

// resolveLocked makes a call's invocation from its head.
func (c *serverConn) resolveLocked(call *serverCall, head []byte, methodSize, payloadSize int) (err error) {
	name, table := head[:methodSize], &c.server.calls
	if call.isStream() {
		table = &c.server.streams
	}
	if last := call.method; last == nil || last.name != string(name) || (last.stream != nil) != call.isStream() {
		call.method = table.find(name)
	}
	known := call.method != nil
	if !known {
		call.method = table.unknown
	}
	v := c.invokeLocked(call, payloadSize)
	v.Method = call.method.name
	if !known {
		v.Method = string(name)
	}
	if call.method.place != nil {
		call.replyFlags |= wire.AlwaysAsk
	}
	if len(head) > methodSize {
		v.Metadata, err = wire.ParseMetadata(head[methodSize:])
	}
	return err
}

// beginRequestLocked takes the frame of a large request.
func (c *serverConn) beginRequestLocked(call *serverCall, m *wire.Message, head []byte) error {
	in := newInbound(m, head)
	call.in = in
	in.done = func() error { return c.receivedLocked(call, in) }
	if m.Flags&wire.HeadFollows == 0 {
		if err := c.resolveLocked(call, in.head, int(m.MethodSize), 0); err != nil {
			return err
		}
	}
	if m.Flags&wire.Asks == 0 {
		call.charged = int(m.HeadSize) + int(m.Size)
		c.allowance -= call.charged
		if c.allowance < 0 {
			return wire.Violation("a request of %d bytes did not ask, and exceeds the allowance", call.charged)
		}
		c.expectLocked(in, payloadFor(call.invocation, int(m.Size)))
	} else {
		c.requestLocked(in)
	}
	return nil
}

// payloadFor returns memory for a large payload. The invocation may be nil.
func payloadFor(v *invocation, size int) []byte {
	if v != nil && v.borrowed != nil {
		return v.borrowed.payload.resize(size)
	}
	return make([]byte, size)
}

func (c *serverConn) receivedLocked(call *serverCall, in *inbound) error {
	if in.dropped {
		return nil
	}
	c.transfers--
	c.keepMemoryLocked(in, &call.reserved)
	call.in = nil
	if call.invocation == nil {
		if err := c.resolveLocked(call, in.head, int(in.MethodSize), 0); err != nil {
			return err
		}
	}
	call.invocation.Payload = in.payload
	c.arrivedLocked(call)
	return nil
}

// arrivedLocked queues a whole request for a handler, or starts a stream's.
func (c *serverConn) arrivedLocked(call *serverCall) {
	if call.isStream() {
		c.openStreamLocked(call)
		return
	}
	c.tally.bytesReceived += uint64(len(call.invocation.Payload))
	call.state = callReady
	c.ready.Push(call)
}

// openStreamOfLocked returns the stream that a frame is for, or nil if that has ended.
func (c *serverConn) openStreamOfLocked(id wire.ID) *serverStream {
	if call := c.callLocked(id); call != nil && call.stream != nil && !call.stream.ended {
		return call.stream
	}
	return nil
}

func (c *serverConn) itemLocked(m *wire.Message, payload []byte) error {
	st := c.openStreamOfLocked(m.ID)
	if st == nil {
		return nil
	}
	if err := st.checkBetweenItemsLocked(); err != nil {
		return err
	}
	if m.Whole() {
		return st.itemLocked(m, bytes.Clone(payload), nil)
	}
	in := newInbound(m, nil)
	in.done = func() error {
		if !in.dropped {
			c.transfers--
			c.stopWatchingLocked(in)
			st.readable.Broadcast()
		}
		return nil
	}
	st.call.in = in
	if err := st.itemLocked(m, nil, in); err != nil || m.Flags&wire.Asks != 0 {
		return err
	}
	c.expectLocked(in, make([]byte, m.Size))
	return nil
}

func (c *serverConn) frameLocked(f *wire.Frame) error {
	switch f.Kind() {
	case wire.KindData:
		return c.dataLocked(f)
	case wire.KindOffer:
		return c.offerLocked(f.Chunk())
	case wire.KindRoom:
		return c.roomLocked(f.Chunk())
	case wire.KindCancel:
		if call := c.callLocked(f.ID()); call != nil {
			c.cancelLocked(call, Code(f.Signal().Code))
		}
		return nil
	case wire.KindProceed, wire.KindWindow, wire.KindCloseSend:
		if st := c.openStreamOfLocked(f.ID()); st != nil {
			return st.signalLocked(f.Signal())
		}
		return nil
	default:
		return unexpected(f.Kind())
	}
}

// incomingLocked returns the large message that is due for an ID. Bytes for a
// call that has just been answered are still on their way at times, and are skipped.
func (c *serverConn) incomingLocked(id wire.ID) *inbound {
	if call := c.callLocked(id); call != nil && call.in != nil && !call.in.dropped {
		return call.in
	}
	return nil
}

func (c *serverConn) dataLocked(f *wire.Frame) error {
	in := c.incomingLocked(f.ID())
	if in == nil {
		return nil
	}
	offset, err := in.announce(len(f.Body))
	if err != nil {
		return err
	}
	in.store(offset, f.Body)
	return c.landedLocked(in, len(f.Body))
}

func (c *serverConn) landedLocked(in *inbound, n int) error {
	c.progressed = true
	c.carried += n
	return in.landed(n)
}
