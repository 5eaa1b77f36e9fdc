package rdma

// The data path. Bytes go as Sends of at most one MTU, whose immediate data
// returns credits. A short Send is inline. Any other is copied to a block of
// the domain or, failing that, to the connection's own spare block, so no
// connection ever waits for memory that another holds.

import (
	"github.com/goverbs/goverbs/internal/fabric/flush"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	maxBulkRequests = 16
	maxBulkBytes    = 2 << 20
	// A device that bounds its bursts gets each in several Writes. Soft-RoCE
	// counts every loss within one Write against the same few retries.
	writesPerBurst = 4
	signalEvery    = 16
	// So many Sends of a quiet connection are signalled, or each would keep an
	// entry of the CQ for as long as it stays quiet.
	quietSends = 2
)

type sendQueue struct {
	depth, inline, sendSize int
	credits                 wire.Credits
	outOfCredits            bool

	posted, retired uint64 // requests, whose IDs count from 1
	signalled       uint64 // the last that was
	signalNext      int
	held            pool.Queue[holding]
	ownInUse        int // of its entries of the CQ
	spareInUse      bool

	bulkRequests, bulkBytes int
	maxBulkBytes, maxWrite  int

	batch  []work.Send // for the next doorbell
	locals []work.Local
}

// A holding is what a request keeps until it completes.
type holding struct {
	id        uint64
	block     pool.Span
	spare     bool
	ownEntry  bool
	bulkBytes int
}

func (c *conn) hasRoomLocked() bool {
	return int(c.posted-c.retired) < c.depth && c.ownInUse < ownEntries
}

// addLocked adds a request to the batch, after hasRoomLocked.
func (c *conn) addLocked(request work.Send, memory pool.Span, holds holding) {
	c.posted++
	request.ID, holds.id = c.posted, c.posted
	surplus := c.poller.borrow()
	if surplus < 0 {
		holds.ownEntry = true
		c.ownInUse++
	}
	if holds.ownEntry || memory.Length > 0 {
		c.held.Push(holds)
	}
	overdue := int(c.posted-c.signalled) >= min(signalEvery, c.depth/2)
	if overdue || holds.bulkBytes > 0 || c.signalNext > 0 || surplus < surplusEntries/2 {
		request.Flags = work.Signaled
		c.signalled = c.posted
		c.signalNext = max(c.signalNext-1, 0)
	}
	var source work.Local
	if memory.Length > 0 {
		source = local(memory)
	}
	c.batch = append(c.batch, request)
	c.locals = append(c.locals, source)
}

func (c *conn) Write(first, second []byte) (written int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.posted
	for size := len(first) + len(second); written < size; {
		skip := min(written, len(first))
		n := c.sendLocked(first[skip:], second[written-skip:])
		if n == 0 {
			break
		}
		written += n
	}
	if c.credits.Due() && c.credits.CanSend() && c.hasRoomLocked() {
		c.addLocked(work.Send{Op: work.OpSendImm, Imm: uint32(c.credits.Send())}, pool.Span{}, holding{})
	}
	if len(c.batch) == 0 {
		return written, nil
	}
	c.counters.Sends.Add(c.posted - before)
	return written, c.postLocked()
}

// sendLocked adds one Send, and returns how many bytes it has.
func (c *conn) sendLocked(first, second []byte) int {
	if !c.credits.CanSend() {
		if !c.outOfCredits {
			c.counters.CreditStalls.Add(1)
		}
		c.outOfCredits = true
		return 0
	}
	c.outOfCredits = false
	if !c.hasRoomLocked() {
		return 0
	}
	size := min(len(first)+len(second), c.sendSize)
	request := work.Send{Op: work.OpSendImm}
	var memory pool.Span
	var holds holding
	if size <= c.inline && size <= len(first) {
		request.Inline = first[:size]
	} else {
		memory = c.domain.take(&c.domain.sends, size)
		holds.block = memory
		if memory.Length == 0 && c.spareInUse {
			return 0
		}
		if memory.Length == 0 {
			size = min(size, c.spares.Length/2)
			memory = pool.Span{Region: c.spares.Region, Offset: c.spares.Offset, Length: size}
			holds.spare, c.spareInUse = true, true
		}
		n := copy(memory.Bytes(), first)
		copy(memory.Bytes()[n:], second)
	}
	request.Imm = uint32(c.credits.Send())
	c.addLocked(request, memory, holds)
	return size
}

func (c *conn) postLocked() error {
	for i := range c.batch {
		if c.locals[i].Length > 0 {
			c.batch[i].Local = c.locals[i : i+1]
		}
	}
	// Only a completion gives back what the requests hold.
	if held := c.held.Len(); held > 0 && c.held.At(held-1).id > c.signalled {
		c.batch[len(c.batch)-1].Flags = work.Signaled
		c.signalled = c.posted
	}
	_, err := c.qp.PostSend(c.batch)
	clear(c.batch)
	c.batch, c.locals = c.batch[:0], c.locals[:0]
	return err
}

// retireLocked frees what the requests up to id held, and counts the bulk ones.
func (c *conn) retireLocked(id uint64) (bulk int) {
	borrowed := int(id - c.retired)
	c.retired = id
	for c.held.Len() > 0 && c.held.At(0).id <= id {
		holds := c.held.Pop()
		holds.block.Give()
		c.spareInUse = c.spareInUse && !holds.spare
		if holds.ownEntry {
			c.ownInUse--
			borrowed--
		}
		if holds.bulkBytes > 0 {
			c.bulkRequests--
			c.bulkBytes -= holds.bulkBytes
			bulk++
		}
	}
	c.poller.surplus.Add(int32(borrowed))
	return bulk
}

// complete takes one completion from the poller.
func (c *conn) complete(done *work.Completion) {
	var block []byte
	if done.Op.IsRecv() {
		block = c.receiver.consume(done.ID)
	}
	switch {
	case done.Status != work.Success:
		c.fail(flush.Explain(c.cm.Err(), done))
	case done.Op == work.OpRecvWriteImm:
		c.fail(wire.Violation("a Write with immediate data"))
	case block != nil:
		c.received(block[:done.Length], done)
	default:
		c.sent(done)
	}
}

func (c *conn) received(b []byte, done *work.Completion) {
	returned := 0
	if done.Flags&work.HasImm != 0 {
		returned = int(done.Imm)
	}
	c.mu.Lock()
	err := c.credits.Receive(returned)
	deliver := c.started && c.err == nil
	if !c.started && err == nil {
		c.early = append(c.early, b...)
	}
	c.mu.Unlock()
	if err != nil {
		c.fail(err)
	} else if deliver {
		c.port.Sink().Receive(b)
	}
}

// repost follows a run of c's completions. Any goroutine's Write may return a
// credit, so none is owed until its receive is back in the queue.
func (c *conn) repost() error {
	if len(c.receiver.again) == 0 {
		return nil
	}
	if err := c.receiver.repost(); err != nil {
		return err
	}
	c.mu.Lock()
	c.credits.Repost()
	deliver := c.started && c.err == nil
	c.mu.Unlock()
	if deliver {
		c.port.Found()
	}
	return nil
}

func (c *conn) sent(done *work.Completion) {
	c.mu.Lock()
	bulk := c.retireLocked(done.ID)
	deliver := c.started && c.err == nil
	c.mu.Unlock()
	if done.Op != work.OpRead && done.Op != work.OpWrite {
		c.counters.SendCompletions.Add(1)
	}
	if !deliver {
		return
	}
	if bulk > 0 {
		c.port.Sink().Completed(bulk)
	}
	c.port.Found()
}

func (c *conn) Idle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.signalNext = quietSends
	c.held.Trim()
	if len(c.batch) == 0 {
		c.batch, c.locals = nil, nil
	}
}

func (c *conn) Bulk() link.Bulk { return (*bulk)(c) }

// bulk is a conn as a [link.Bulk].
type bulk conn

func (b *bulk) Domain() link.Domain { return b.domain }

func (b *bulk) Spins(bytes int) bool {
	return b.tuning.NoSpinBytes == 0 || bytes < b.tuning.NoSpinBytes
}

func (b *bulk) Spare() pool.Span {
	half := b.spares.Length / 2
	return pool.Span{Region: b.spares.Region, Offset: b.spares.Offset + half, Length: half}
}

func (b *bulk) MaxWrite() int { return b.maxWrite }

func (b *bulk) Room(size int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	size = min(size, b.maxBulkBytes)
	if !(*conn)(b).hasRoomLocked() || b.bulkRequests >= min(maxBulkRequests, max(b.depth/2, 1)) || b.bulkBytes+size > b.maxBulkBytes {
		return 0
	}
	return size
}

func (b *bulk) Read(local pool.Span, address uint64, key uint32) {
	b.add(work.OpRead, local, address, key)
}

func (b *bulk) Write(local pool.Span, address uint64, key uint32) {
	b.add(work.OpWrite, local, address, key)
}

func (b *bulk) add(op work.Op, memory pool.Span, address uint64, key uint32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.bulkRequests++
	b.bulkBytes += memory.Length
	request := work.Send{Op: op, Remote: work.Remote{Addr: address, Length: uint32(memory.Length), Key: key}}
	(*conn)(b).addLocked(request, memory, holding{bulkBytes: memory.Length})
}
