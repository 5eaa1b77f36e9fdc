package rpc

// Large messages. After frameBegin, the sender moves a message's method and
// metadata, and then its payload, in chunks. Messages take turns, a chunk at a
// time, and small ones go first.
//
// A chunk is copied to data blocks and offered; the receiver reads it into
// data blocks of its own, copies it out and releases it. A Buffer stands in
// for the blocks at either end. Blocks are in the device's or the peer's hands
// from then until the release or the completion, or until the link is closed,
// whatever becomes of the call.
//
// A connection that can get no data block at all never waits for another to
// give one up: it sends chunks inside packets, and reads into its spare block.
// So no pool is too small to finish, and no peer can hold up another.

// burstSize is how much is copied before the first of it is posted.
const burstSize = 2 * chunkSize

// An outbound is a large message being sent.
type outbound struct {
	id         uint32
	head, body []byte // what is left of each
	loan       *loan  // set if body lies in a Buffer
	sent       int    // bytes of body
	dropped    bool
	done       func() // called once the last byte is on its way; may be nil
}

func (o *outbound) left() bool { return len(o.head)+len(o.body) > 0 }

// drop stops the message, so that its memory is not touched again.
func (o *outbound) drop() { o.head, o.body, o.dropped = nil, nil, true }

// An inbound is a large message being received.
type inbound struct {
	begin      frame
	head, body []byte
	loan       *loan // set if body lies in a Buffer
	announced  int   // bytes of head and body that chunks have covered
	missing    int   // bytes that have not landed
	dropped    bool  // they are skipped
}

func newInbound(f *frame) *inbound {
	return &inbound{begin: *f, missing: int(f.word) + int(f.size)}
}

func (in *inbound) drop() { in.head, in.body, in.dropped = nil, nil, true }

func (in *inbound) unannounced() int { return int(in.begin.word) + int(in.begin.size) - in.announced }

// An offer is a chunk that the peer may read.
type offer struct {
	lease
	loan *loan
}

// A fetch is a chunk that the peer has offered, or the part of one that a
// single Read moves.
type fetch struct {
	in             *inbound // nil if its call is gone
	offset, length int      // in the body
	address        uint64
	key            uint32

	summed bool // the offer came with a checksum of the body from start
	start  int
	sum    uint64

	target lease
	loan   *loan
	last   bool // of its offer
}

type transfers struct {
	sources, targets        window
	outbounds               queue[*outbound]
	offers                  queue[offer]
	fetches                 queue[fetch] // not yet begun
	reads                   queue[fetch] // in flight
	offeredBytes, readBytes int          // in offers and in reads
	releases                int          // offers that are done with, to be reported
	sendSums                bool
}

// packMessage packs a message whole, or announces it if it is large. Without
// room it does nothing, and returns false.
func (c *conn) packMessage(f *frame, head, body []byte) (large, packed bool) {
	f.word, f.size = uint32(len(head)), uint32(len(body))
	n := len(head) + len(body)
	f.kind = frameMessage
	if large = n > c.maxBody(); large {
		f.kind, n = frameBegin, 0
	}
	b := c.reserve(n)
	if b == nil {
		return large, false
	}
	f.put(b)
	if !large {
		copy(b[frameSize:], head)
		copy(b[frameSize+len(head):], body)
	}
	return large, true
}

// push sends the next chunks.
func (c *conn) push() {
	for copied := 0; c.outbounds.len() > 0 && copied < burstSize; {
		o := *c.outbounds.at(0)
		if !o.dropped {
			n := c.pushChunk(o)
			if n == 0 {
				return
			}
			copied += n
			c.progressed()
		}
		c.outbounds.pop()
		if o.left() {
			c.outbounds.push(o)
		} else if !o.dropped && o.done != nil {
			o.done()
		}
	}
}

// pushChunk sends the next chunk of o if it can, and returns its length.
func (c *conn) pushChunk(o *outbound) int {
	if len(o.head) > 0 {
		n := c.packData(o.id, o.head)
		o.head = o.head[n:]
		return n
	}
	n := 0
	if c.stream {
		n = c.packData(o.id, o.body)
	} else if c.offers.len() < maxOffers {
		n = c.offerChunk(o)
	}
	o.body, o.sent = o.body[n:], o.sent+n
	return n
}

func (c *conn) packData(id uint32, data []byte) int {
	n := min(len(data), c.maxBody())
	if free := cap(c.packet) - len(c.packet) - frameSize; free >= c.packetSize/4 {
		n = min(n, free)
	}
	b := c.reserve(n)
	if b == nil {
		return 0
	}
	(&frame{kind: frameData, id: id, size: uint32(n)}).put(b)
	return copy(b[frameSize:], data)
}

func (c *conn) offerChunk(o *outbound) int {
	var source lease
	if o.loan != nil {
		if c.offeredBytes >= 2*windowSize {
			return 0 // others get their turn
		}
		source.span = o.loan.span(o.sent, min(len(o.body), chunkSize))
	} else {
		var ok bool
		if source, ok = c.sources.take(len(o.body)); !ok {
			if c.sources.blocks > 0 {
				return 0 // a release will come
			}
			c.endpoint.counters.poolStalls.Add(1)
			return c.packData(o.id, o.body)
		}
	}
	extra := 0
	if c.sendSums {
		extra = sumSize
	}
	b := c.reserve(extra)
	if b == nil {
		c.sources.give(source)
		return 0
	}
	if o.loan != nil {
		o.loan.hold()
	} else {
		copy(source.bytes(), o.body)
	}
	f := frame{
		kind: frameOffer, id: o.id, size: uint32(source.length),
		word: source.region.key, wide: source.region.address + uint64(source.offset),
	}
	if c.sendSums {
		f.flags = flagSum
		le.PutUint64(b[frameSize:], checksum(source.bytes()))
	}
	f.put(b)
	c.offers.push(offer{source, o.loan})
	c.offeredBytes += source.length
	c.expectProgress()
	return source.length
}

func (c *conn) handleRelease(n int) error {
	if n > c.offers.len() {
		return violation("%d offers were released, of %d", n, c.offers.len())
	}
	for range n {
		o := c.offers.pop()
		c.sources.give(o.lease)
		c.offeredBytes -= o.length
		o.loan.release()
		c.moved = true
	}
	return nil
}

// handleChunk takes frameData or frameOffer. Chunks of a call that has just
// been answered are still on their way at times, and are skipped.
func (c *conn) handleChunk(f *frame, data []byte) error {
	in, n := c.role.incoming(f.id), int(f.size)
	if n == 0 {
		return violation("an empty chunk")
	}
	c.progressed()
	offset := 0 // in the body, and so negative in the head
	if in != nil {
		offset = in.announced - int(in.begin.word)
		if n > in.unannounced() || offset < 0 && (f.kind == frameOffer || offset+n > 0) {
			return violation("a chunk of %d bytes at %d does not fit its message", n, in.announced)
		}
		in.announced += n
	}
	if f.kind == frameOffer {
		if c.stream || n > chunkSize || c.fetches.len()+c.releases >= maxOffers {
			return violation("an offer of %d bytes that can't be read", n)
		}
		chunk := fetch{in: in, offset: offset, length: n, address: f.wide, key: f.word}
		if f.flags&flagSum != 0 {
			chunk.summed, chunk.start, chunk.sum = true, offset, le.Uint64(data)
		}
		c.fetches.push(chunk)
		return nil
	}
	switch {
	case in == nil:
		return nil
	case in.dropped:
	case offset < 0:
		copy(in.head[len(in.head)+offset:], data)
	default:
		copy(in.body[offset:], data)
	}
	return c.landed(in, n)
}

func (c *conn) landed(in *inbound, n int) error {
	if in.missing -= n; in.missing > 0 {
		return nil
	}
	return c.role.received(in)
}

// pull begins the next Reads. Offers are released in the order they came.
func (c *conn) pull() {
	for c.fetches.len() > 0 && c.reads.len() < c.maxReads {
		next := c.fetches.at(0)
		if next.in == nil || next.in.dropped {
			if c.reads.len() > 0 {
				return
			}
			c.releases++
			if skipped := c.fetches.pop(); skipped.in != nil {
				_ = c.landed(skipped.in, skipped.length) // only a message that is parsed can be wrong
			}
			continue
		}
		read := *next
		read.length = min(read.length, c.maxReadBytes)
		if c.readBytes+read.length > c.maxReadBytes || !c.chooseTarget(&read) {
			return
		}
		read.length = read.target.length
		next.offset += read.length
		next.address += uint64(read.length)
		if next.length -= read.length; next.length == 0 {
			read.last = true
			c.fetches.pop()
		}
		c.reads.push(read)
		c.readBytes += read.length
		c.ops = append(c.ops, op{local: read.target.span, read: true, signal: true, address: read.address, key: read.key})
		c.endpoint.counters.reads.Add(1)
	}
}

func (c *conn) chooseTarget(read *fetch) (ok bool) {
	if read.loan = read.in.loan; read.loan != nil {
		read.loan.hold()
		read.target.span = read.loan.span(read.offset, read.length)
		return true
	}
	if read.target, ok = c.targets.take(read.length); ok || c.reads.len() > 0 {
		return ok
	}
	c.endpoint.counters.poolStalls.Add(1)
	read.target.span = c.block(c.receives + c.sendBlocks)
	read.target.length = min(read.target.length, read.length)
	return true
}

func (c *conn) readDone() error {
	read := c.reads.pop()
	c.readBytes -= read.length
	if read.loan == nil && !read.in.dropped {
		copy(read.in.body[read.offset:], read.target.bytes())
	}
	c.targets.give(read.target)
	read.loan.release()
	if read.last {
		if read.summed && !read.in.dropped && checksum(read.in.body[read.start:read.offset+read.length]) != read.sum {
			return errDamaged
		}
		c.releases++
	}
	c.progressed()
	return c.landed(read.in, read.length)
}

// returnLoans lets go of the Buffers that a closed link was using.
func (c *conn) returnLoans() {
	for c.offers.len() > 0 {
		c.offers.pop().loan.release()
	}
	for c.reads.len() > 0 {
		c.reads.pop().loan.release()
	}
}
