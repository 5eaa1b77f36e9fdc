package rpc

// What a client does with the server's frames.

import (
	"bytes"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

func (c *clientConn) messageLocked(m *wire.Message, body []byte) error {
	s := c.slotLocked(m.ID)
	// The commonest message needs none of the other's care.
	if s != nil && s.isSmallCall() && m.IsPlainReply() && len(body) <= c.info.MaxMessageSize {
		call := s.call
		call.Reply = append(call.Reply, body...)
		c.freeSlotLocked(s)
		c.answered++
		c.subchannel.endLocked(call, nil)
		return nil
	}
	return c.otherMessageLocked(s, m, body)
}

func (c *clientConn) otherMessageLocked(s *clientSlot, m *wire.Message, body []byte) error {
	head, payload := m.Split(body)
	limit := c.info.MaxMessageSize
	switch {
	case s == nil || m.Kind == wire.KindRequest:
		return wire.Violation("a frame of kind %d for a call that is not in flight", m.Kind)
	case m.Kind == wire.KindReply && Code(m.Code) != OK:
		limit = wire.MaxErrorText
	case m.Kind == wire.KindHeader || m.Kind == wire.KindReply && s.isStream:
		limit = 0
	}
	if !m.Within(limit) {
		return m.Violation()
	}
	if m.Kind != wire.KindReply {
		return c.streamMessageLocked(s, m, head, payload)
	}
	if s.in != nil && s.in.Kind == wire.KindReply || s.unsent() && Code(m.Code) == OK {
		return unexpected(m.Kind)
	}
	c.discardLocked(s) // a stream may end in the middle of an item
	if !m.Whole() {
		c.beginReplyLocked(s, m, head)
		return nil
	}
	// The reply may go where the request was.
	c.dropRequestLocked(s)
	if s.call != nil && Code(m.Code) == OK {
		payload = append(s.call.Reply, payload...)
	}
	return c.answerLocked(s, m, head, payload)
}

func (c *clientConn) beginReplyLocked(s *clientSlot, m *wire.Message, head []byte) {
	c.dropRequestLocked(s)
	in := newInbound(m, head)
	in.done = func() error { return c.answerLocked(c.slotLocked(in.ID), &in.Message, in.head, in.payload) }
	s.in = in
	switch size := int(m.Size); {
	case s.call == nil && s.stream == nil:
		in.drop()
	case s.call != nil && Code(m.Code) == OK && size <= cap(s.call.Reply):
		c.expectLocked(in, s.call.Reply[:size])
	default:
		c.expectLocked(in, make([]byte, size))
	}
}

// answerLocked ends the call or stream in s. Unless that failed, payload is the
// caller's to keep.
func (c *clientConn) answerLocked(s *clientSlot, m *wire.Message, head, payload []byte) error {
	md, err := wire.ParseMetadata(head)
	if err != nil {
		return err
	}
	call, stream := s.call, s.stream
	code, notRun := Code(m.Code), m.Flags&wire.NotRun != 0
	if m.Flags&wire.AlwaysAsk != 0 && call != nil && len(c.alwaysAsk) < maxAskingMethods {
		if c.alwaysAsk == nil {
			c.alwaysAsk = map[string]bool{}
		}
		c.alwaysAsk[call.Method] = true
	}
	c.vacateLocked(s)
	var failure *Error
	if code != OK {
		failure = &Error{Code: code, Message: string(payload), notSent: notRun}
	}
	switch {
	case stream != nil:
		stream.trailer = md
		stream.endLocked(failure)
	case call == nil:
	case notRun && code != OK && (m.Flags&wire.SendAgain != 0 || code == Unavailable && c.draining):
		c.requeueLocked(call)
	default:
		c.answered++
		call.ReplyMetadata = md
		if code == OK {
			call.Reply = payload
		}
		c.subchannel.endLocked(call, failure)
	}
	return nil
}

// streamMessageLocked takes an Item or a Header.
func (c *clientConn) streamMessageLocked(s *clientSlot, m *wire.Message, head, payload []byte) error {
	st := s.stream
	switch {
	case !s.isStream || s.call != nil || s.in != nil && st != nil:
		return unexpected(m.Kind)
	case st == nil:
		return nil // it was cancelled, and what follows is skipped too
	case m.Whole() && m.Kind == wire.KindHeader:
		return st.headerLocked(head)
	}
	st.hasHeader = st.hasHeader || m.Kind == wire.KindItem
	if m.Whole() {
		return st.itemLocked(m, bytes.Clone(payload), nil)
	}
	in := newInbound(m, head)
	s.in = in
	in.done = func() error {
		c.discardLocked(c.slotLocked(in.ID))
		if in.Kind == wire.KindHeader && !in.dropped {
			return st.headerLocked(in.head)
		}
		st.readable.Broadcast()
		return nil
	}
	if m.Kind == wire.KindItem {
		if err := st.itemLocked(m, nil, in); err != nil || m.Flags&wire.Asks != 0 {
			return err
		}
	}
	c.expectLocked(in, make([]byte, m.Size))
	return nil
}

func (c *clientConn) requestLocked(in *inbound) {
	go func() {
		payload := make([]byte, in.Size) // it may be too large to clear under the lock
		c.mu.Lock()
		defer c.mu.Unlock()
		if !in.dropped {
			c.signalLocked(wire.Signal{Kind: wire.KindProceed, ID: in.ID})
			c.expectLocked(in, payload)
			c.sendLocked()
		}
	}()
}

func (c *clientConn) frameLocked(f *wire.Frame) error {
	switch f.Kind() {
	case wire.KindGoAway:
		c.draining = true
		c.subchannel.retireLocked(c)
		return nil
	case wire.KindRelease:
		count := f.Signal().Count
		if count > c.offers.Len() {
			return wire.Violation("%d offers were released, of %d", count, c.offers.Len())
		}
		c.releaseOffersLocked(count)
		return nil
	default:
	}
	s := c.slotLocked(f.ID())
	if s == nil {
		return wire.Violation("a frame of kind %d for a call that is not in flight", f.Kind())
	}
	switch kind := f.Kind(); {
	case kind == wire.KindData || kind == wire.KindWritten:
		return c.pieceLocked(s, f)
	case kind == wire.KindProceed && s.stream != nil:
		s.stream.proceedLocked()
	case kind == wire.KindProceed:
		if s.out != nil && !s.out.started {
			c.startLocked(s.out)
		}
	case kind == wire.KindWindow && s.isStream:
		if s.stream != nil {
			return s.stream.growLocked(f.Signal().Count)
		}
	case kind == wire.KindAbortItem && s.isStream && (s.in == nil || s.in.Kind != wire.KindReply):
		c.discardLocked(s)
	case kind == wire.KindAbort && s.call == nil && s.stream == nil:
		c.vacateLocked(s)
	default:
		return unexpected(kind)
	}
	return nil
}

// pieceLocked takes Data or Written.
func (c *clientConn) pieceLocked(s *clientSlot, f *wire.Frame) error {
	in := s.in
	written := f.Kind() == wire.KindWritten
	n := len(f.Body)
	if written {
		n = f.Piece().Size
	}
	switch {
	case in == nil && s.isStream && s.stream == nil && !written:
		return nil // of a cancelled stream
	case in == nil:
		return unexpected(f.Kind())
	}
	offset, err := in.announce(n)
	if err != nil {
		return err
	}
	if offset >= 0 && c.usesRooms(in) {
		err = c.fillRoomLocked(in, offset, n, written)
	} else if written {
		err = unexpected(f.Kind())
	}
	if err != nil {
		return err
	}
	in.store(offset, f.Body)
	if offset+n == 0 {
		c.wantRoomsLocked(in) // the head is whole
	}
	return in.landed(n)
}
