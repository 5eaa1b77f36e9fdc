package rpc

// The path of a small call; docs/internals/rpc-engine.md has the rest.
//
//  1. The caller packs a Request into its connection's output (clientconn.go).
//  2. A flush hands the output to the link (output.go).
//  3. The server's poller passes the bytes to Receive, here, which queues the
//     call (serverconn.go).
//  4. The poller calls Serve, which runs the handler or starts a goroutine for
//     it (dispatch.go). The Reply is packed, and goes back in the same way.
//
// One mutex guards a connection. Nothing waits for a peer, for memory or for a
// handler while holding it.

import (
	"errors"
	"sync"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A role is the half of the engine in which clients and servers differ.
type role interface {
	link.Sink
	// messageLocked takes a message's frame. The body is valid until it returns.
	messageLocked(m *wire.Message, body []byte) error
	// frameLocked takes any other frame but Ping and Pong.
	frameLocked(f *wire.Frame) error
	// fillLocked packs what was waiting for room, and moves bulk bytes.
	fillLocked()
	// sendPayloadLocked sends the next of a payload that isn't sent as Data.
	sendPayloadLocked(o *outbound) (moved, again bool)
	// requestLocked fetches a stream's item that asked, for which its reader waits.
	requestLocked(in *inbound)
	// tickLocked runs every tickInterval while something is under way, and
	// tells whether that is still so, and whether it depends on the peer.
	tickLocked() (underWay, waitsForPeer bool)
	// trimLocked frees memory, if nothing is in flight.
	trimLocked()
	// failedLocked ends all calls and streams, and has the connection released.
	failedLocked()
}

// A conn is the half of the engine that clients and servers share.
type conn struct {
	mu       *sync.Mutex
	endpoint *endpoint
	tally    *tally
	role     role
	link     link.Link
	port     *link.Port
	bulk     link.Bulk // nil without RDMA
	err      error     // why the connection ended
	info     ConnectionInfo

	peerWindow int // of each stream
	decoder    wire.Decoder
	message    wire.Message  // the one being handled, here so that it is not allocated
	clock      instant       // read once for each batch of frames; zero until then
	activity   link.Activity // since the last Serve

	output
	liveness
}

// agree settles the connection's limits, given the peer's hello.
func (c *conn) agree(l link.Link, own, peer wire.Hello) {
	c.link = l
	c.port = l.Port()
	c.bulk = l.Bulk()
	c.peerWindow = peer.StreamWindow
	c.info = describe(l.Info())
	c.info.PacketSize = min(own.PacketSize, peer.PacketSize)
	c.info.MaxMessageSize = min(own.MaxMessage, peer.MaxMessage)
	c.info.MaxCalls = min(own.Calls, peer.Calls)
	c.info.MaxStreams = min(own.Streams, peer.Streams)
	c.decoder.PacketSize = c.info.PacketSize
	if c.bulk != nil {
		c.endpoint.memory.attach(c.bulk.Domain(), c.endpoint.log)
	}
	// Nothing is sent before the link has started, which ends with a Resume.
	c.flushDue = true
}

// start lets a connection live whose handshake is done.
func (c *conn) start() {
	c.endpoint.counters.opened()
	c.endpoint.log.Debug("rpc: connected", "connection", c.info)
	c.link.Start(c.role)
	c.mu.Lock()
	c.started = true
	c.keepalive = joinKeepalive(c)
	if c.err != nil {
		c.role.failedLocked()
	}
	c.mu.Unlock()
	c.role.Resume()
}

// Receive implements [link.Sink].
func (c *conn) Receive(b []byte) {
	c.mu.Lock()
	c.flushDue = true // by the Serve that follows
	c.clock = 0
	c.heard = c.heard || len(b) > 0
	for len(b) > 0 && c.err == nil {
		f, rest, err := c.decoder.Next(b)
		switch {
		case f == nil:
		case f.IsMessage():
			c.workLocked()
			f.Message(&c.message)
			err = c.role.messageLocked(&c.message, f.Body)
		default:
			err = c.handleLocked(f)
		}
		if err != nil {
			c.failLocked(err)
		}
		b = rest
	}
	c.mu.Unlock()
}

func (c *conn) handleLocked(f *wire.Frame) error {
	switch f.Kind() {
	case wire.KindPing:
		if !c.full { // else what waits is sign of life enough
			c.signalLocked(wire.Signal{Kind: wire.KindPong})
		}
		return nil
	case wire.KindPong:
		return nil
	default:
		c.workLocked()
		return c.role.frameLocked(f)
	}
}

// workLocked notes traffic other than keepalives.
func (c *conn) workLocked() { c.activity, c.worked = link.Busy, true }

// takeActivityLocked ends a Serve, with so many bulk bytes on their way.
func (c *conn) takeActivityLocked(bulkBytes int) link.Activity {
	activity := c.activity
	c.activity = link.Quiet
	if bulkBytes > 0 && c.err == nil && !c.bulk.Spins(bulkBytes) {
		return link.Waiting
	}
	return activity
}

func (c *conn) nowLocked() instant {
	if c.clock == 0 {
		c.clock = now()
	}
	return c.clock
}

// Fail implements [link.Sink].
func (c *conn) Fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(err)
}

func (c *conn) failLocked(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.output = output{}
	if c.started {
		c.role.failedLocked()
	}
}

// closeLink follows a failure. After it no device touches the connection's memory.
func (c *conn) closeLink(expected ...error) {
	c.keepalive.leave(c)
	if c.bulk != nil {
		c.endpoint.memory.detach(c.bulk.Domain())
	}
	e := c.endpoint
	if err := c.link.Close(); err != nil {
		e.log.Error("rpc: freeing a connection", "error", err)
	}
	log, failed := e.log.Warn, true
	for _, end := range expected {
		if errors.Is(c.err, end) {
			log, failed = e.log.Debug, false
		}
	}
	log("rpc: connection ended", "peer", c.info.Remote, "reason", c.err)
	e.counters.closed(failed)
}

func unexpected(kind wire.Kind) error { return wire.Violation("an unexpected frame of kind %d", kind) }
