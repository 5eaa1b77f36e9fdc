package rpc

// A conn is the half of the engine that clients and servers share: packets,
// credits, large messages (transfer.go) and timeouts (liveness.go).
//
// One mutex guards it, and methods expect it held unless they say otherwise.
// It is dropped only to post, to poll and to run handlers. Any goroutine may
// pack frames and post them. One at a time, the driver, handles completions;
// it never waits for anything but the link, so receives always come back.
//
// Four budgets are kept. A packet is begun only with a credit and a send block
// in hand, so what is packed is as good as sent. Send blocks and Reads each
// have their own part of the send queue. The CQ holds both queues whole. Data
// blocks are counted by the windows.

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

// A role is the half of the engine in which clients and servers differ.
type role interface {
	// handle takes a frame that concerns a call. The body is valid until it
	// returns.
	handle(f *frame, body []byte) error
	// incoming returns the large message being received for a call, if any.
	incoming(id uint32) *inbound
	// received says that all of it has landed or was skipped.
	received(in *inbound) error
	// fill packs the messages that were waiting for room.
	fill()
	// waitsForPeer tells whether something is stuck unless the peer acts.
	waitsForPeer() bool
	// failed ends all calls.
	failed()
}

type conn struct {
	mu       *sync.Mutex
	endpoint *endpoint
	link     link
	role     role
	err      error // why the connection ended; its memory is then off limits

	layout
	domain       domain
	stream       bool
	software     bool
	memory       *region
	blocks       int // taken from the metadata pool
	packetSize   int
	maxMessage   int
	maxCalls     int
	maxReads     int
	maxReadBytes int
	peerReceives int
	info         ConnectionInfo

	// Sending.
	credits    int
	owed       int    // receives posted again and not yet reported
	packet     []byte // the open packet, with a capacity of packetSize; or nil
	sends      uint64 // packets sealed
	sendsDone  uint64
	unsignaled int
	control    queue[frame] // goes before all else
	ops, spare []op
	posting    bool
	posted     sync.Cond // posting has ended on a failed connection
	starved    bool      // for credits

	// Driving. While flushDue is set the driver is awake or about to be, and
	// others leave posting to it, so that their messages share packets.
	flushDue     bool
	nudged       atomic.Bool // ends the driver's spin
	spinner      spin.Waiter
	oneProcessor bool // then nothing else runs during a spin
	events       []event
	nextRecv     int
	consumed     []span
	clock        instant // read once for each batch of events; zero until then
	frame        frame   // the one being handled, here so that it is not allocated

	transfers
	liveness
}

func (c *conn) init(mu *sync.Mutex, e *endpoint, l link, r role) {
	c.mu, c.posted.L, c.endpoint, c.link, c.role = mu, mu, e, l, r
	c.events = make([]event, e.PollBatchSize)
	c.oneProcessor = runtime.GOMAXPROCS(0) == 1
}

// established begins the life of a connection whose handshake is done.
func (c *conn) established() {
	c.keepalive = time.AfterFunc(c.keepaliveInterval(), c.checkSilence)
	c.endpoint.counters.opened()
	c.endpoint.log.Debug("rpc: connected", "connection", c.info)
}

// reserve returns room for a frame and n further bytes, after all control
// frames that are due, or nil if there is none now.
func (c *conn) reserve(n int) []byte {
	if (c.control.len() > 0 || c.releases > 0) && !c.packControl() {
		return nil
	}
	return c.room(frameSize + n)
}

func (c *conn) room(n int) []byte {
	used := len(c.packet)
	if used+n > cap(c.packet) {
		if !c.nextPacket() {
			return nil
		}
		used = packetHeaderSize
	}
	c.packet = c.packet[:used+n]
	return c.packet[used:]
}

// maxBody is the most that can follow one frame.
func (c *conn) maxBody() int { return c.packetSize - packetHeaderSize - frameSize }

// owesMany tells whether the peer's credits are worth a packet of their own.
// Since that takes at least two, such packets don't answer each other for ever.
func (c *conn) owesMany() bool { return c.owed >= c.receives/2 }

// nextPacket seals the open packet and begins another. The last credit is
// spent only on a packet that returns many, or both ends could run dry.
func (c *conn) nextPacket() bool {
	c.seal()
	if c.credits == 0 || c.credits == 1 && !c.owesMany() {
		if !c.starved {
			c.starved = true
			c.endpoint.counters.creditStalls.Add(1)
		}
		return false
	}
	if c.sends-c.sendsDone == uint64(c.sendBlocks) {
		return false
	}
	c.credits--
	c.starved = false
	c.packet = c.sendBlock().bytes()[:packetHeaderSize:c.packetSize]
	return true
}

func (c *conn) sendBlock() span { return c.block(c.receives + int(c.sends%uint64(c.sendBlocks))) }

func (c *conn) seal() {
	if c.packet == nil {
		return
	}
	le.PutUint32(c.packet, uint32(c.owed))
	local := c.sendBlock()
	local.length = len(c.packet)
	c.packet, c.owed = nil, 0
	c.sends++
	c.unsignaled++
	signal := c.endpoint.rdma.SignalAll || c.unsignaled >= c.sendBlocks/2
	if signal {
		c.unsignaled = 0
	}
	c.ops = append(c.ops, op{local: local, signal: signal, count: c.sends})
	c.endpoint.counters.sends.Add(1)
}

// packControl packs the control frames, and tells whether all found room.
func (c *conn) packControl() bool {
	if c.releases > 0 {
		b := c.room(frameSize)
		if b == nil {
			return false
		}
		(&frame{kind: frameRelease, size: uint32(c.releases)}).put(b)
		c.releases = 0
	}
	for c.control.len() > 0 {
		b := c.room(frameSize)
		if b == nil {
			return false
		}
		f := c.control.pop()
		f.put(b)
		c.pingQueued = c.pingQueued && f.kind != framePing
		c.pongQueued = c.pongQueued && f.kind != framePong
	}
	return true
}

// send has what is packed or queued posted, by the driver if it is awake. It
// may drop the lock.
func (c *conn) send() {
	if !c.flushDue {
		c.flush(false)
	} else if !c.nudged.Load() {
		c.nudged.Store(true)
	}
}

// flush packs and posts all that can go now. It may drop the lock.
func (c *conn) flush(driver bool) {
	if driver && c.nudged.Load() {
		c.nudged.Store(false)
	}
	for !c.posting && c.err == nil {
		c.pull()
		if c.err != nil {
			return
		}
		// While more is being read than has been, releases wait for company.
		if c.control.len() > 0 || c.releases > c.fetches.len()+c.reads.len() {
			c.packControl()
		}
		c.role.fill()
		c.push()
		if c.packet == nil && c.owesMany() {
			c.nextPacket()
		}
		c.seal()
		if len(c.ops) == 0 {
			return
		}
		c.post()
		if c.flushDue && !driver {
			c.nudged.Store(true)
			return
		}
	}
}

func (c *conn) post() {
	ops, sends := c.ops, c.sends
	c.ops, c.posting = c.spare[:0], true
	c.mu.Unlock()
	err := c.link.post(ops)
	c.mu.Lock()
	c.spare, c.posting = ops, false
	if c.stream {
		c.sendsDone = sends
	}
	if err != nil {
		c.fail(err)
	}
	if c.err != nil {
		c.posted.Broadcast()
	}
}

// spin polls briefly without the lock, handles what came, and tells whether
// there is anything to do. Only the driver calls it.
func (c *conn) spin() bool {
	var n int
	var err error
	bulk := c.software && c.readBytes+c.offeredBytes >= softwareBulk
	c.mu.Unlock()
	if c.stream || c.oneProcessor {
		runtime.Gosched() // lets those who were just woken add to the packet
	}
	if bulk || c.stream {
		n, err = c.link.poll(c.events)
	} else {
		c.spinner.Until(func() bool {
			n, err = c.link.poll(c.events)
			return n > 0 || err != nil || c.nudged.Load()
		})
	}
	c.mu.Lock()
	c.handleEvents(n, err)
	return n > 0 || c.err != nil || c.nudged.Load()
}

// park sleeps until there are events, and handles them. Only the driver calls it.
func (c *conn) park() {
	c.flushDue = false
	c.flush(true)
	c.mu.Unlock()
	n, err := c.link.wait(c.events)
	c.mu.Lock()
	c.flushDue = true
	c.handleEvents(n, err)
}

func (c *conn) now() instant {
	if c.clock == 0 {
		c.clock = now()
	}
	return c.clock
}

func (c *conn) handleEvents(n int, linkErr error) {
	c.clock = 0
	if n > 0 {
		c.endpoint.counters.polls.Add(1)
	}
	for i := 0; i < n && c.err == nil; i++ {
		var err error
		switch ev := &c.events[i]; ev.kind {
		case eventReceived:
			block := c.block(c.nextRecv)
			if c.nextRecv++; c.nextRecv == c.receives {
				c.nextRecv = 0
			}
			c.consumed = append(c.consumed, block)
			err = c.handlePacket(block.bytes()[:ev.length])
		case eventSent:
			c.sendsDone = ev.count
			c.endpoint.counters.sendCompletions.Add(1)
		case eventRead:
			err = c.readDone()
		}
		if err != nil {
			c.fail(err)
		}
	}
	if linkErr == nil && c.err == nil && len(c.consumed) > 0 {
		linkErr = c.link.receive(c.consumed)
		c.owed += len(c.consumed)
		c.consumed = c.consumed[:0]
		if c.owed > c.receives {
			linkErr = violation("packets were sent without credits")
		}
	}
	if linkErr != nil {
		c.fail(linkErr)
	}
}

func (c *conn) handlePacket(b []byte) error {
	if len(b) < packetHeaderSize {
		return violation("a packet of %d bytes", len(b))
	}
	c.heard = true
	if c.credits += int(le.Uint32(b)); c.credits > c.peerReceives {
		return violation("more credits were returned than spent")
	}
	f := &c.frame
	for b = b[packetHeaderSize:]; len(b) > 0; {
		body, rest, err := f.parse(b)
		if err != nil {
			return err
		}
		switch b = rest; f.kind {
		case frameData, frameOffer:
			err = c.handleChunk(f, body)
		case frameRelease:
			err = c.handleRelease(int(f.size))
		case framePing:
			if !c.pongQueued {
				c.pongQueued = true
				c.control.push(frame{kind: framePong})
			}
		case framePong:
		default:
			err = c.role.handle(f, body)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// fail ends the connection and its calls. The driver then calls finish.
func (c *conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err, c.packet = err, nil
	c.nudged.Store(true)
	c.link.interrupt()
	c.role.failed()
}

// finish frees a connection that has failed, and drops the lock for good.
func (c *conn) finish(expected bool) {
	for c.posting {
		c.posted.Wait()
	}
	c.stopTimers()
	c.mu.Unlock()
	c.release()
	log := c.endpoint.log.Debug
	if !expected {
		log = c.endpoint.log.Warn
	}
	log("rpc: connection ended", "peer", c.info.Remote, "reason", c.err)
	c.endpoint.counters.closed(!expected)
}

// release gives everything back, memory only once the device is done with it.
// Nothing else may be using the connection, and the lock is not held.
func (c *conn) release() {
	err := c.link.close()
	c.returnLoans()
	err = errors.Join(err, c.sources.close(), c.targets.close())
	if c.memory != nil {
		err = errors.Join(err, c.memory.free())
	}
	c.endpoint.metadataPool.give(c.blocks)
	if err = errors.Join(err, c.link.free()); err != nil {
		c.endpoint.log.Error("rpc: freeing a connection", "error", err)
	}
}
