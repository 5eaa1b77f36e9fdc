package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

const (
	minSendBlocks = 2
	maxSendBlocks = 32
	maxReads      = 16 // in flight on a connection

	// minConnBlocks includes the spare block, which is the target of Reads
	// when the data pool has nothing to give.
	minConnBlocks = minReceives + minSendBlocks + 1
)

// What suits Soft-RoCE.
const (
	// softwareSpin outlasts a round trip to a peer that has to be woken, under
	// emulation too. With less, two ends that have both slept never recover.
	softwareSpin = 2 * time.Millisecond
	// softwareHold outlasts a round trip to a peer that is polling. A yield
	// wakes another thread, which takes a processor from the peer or the kernel.
	softwareHold = 125 * time.Microsecond
	// softwareBulk is so many bytes on their way that spinning would only take
	// the processor from the kernel.
	softwareBulk = 128 << 10
	// softwareReadPackets bounds the burst with which a peer answers Reads.
	softwareReadPackets = 64
)

var errPoolSpent = errors.New("its metadata pool is used up (metadata_memory_pool_capacity)")

// A layout divides a connection's metadata blocks, which lie in one region.
type layout struct {
	receives, sendBlocks int
}

func (l layout) blocks() int { return l.receives + l.sendBlocks + 1 }

// shrink returns the largest layout within l that has at most blocks.
func (l layout) shrink(blocks int) layout {
	if blocks < l.blocks() {
		l.sendBlocks = max(minSendBlocks, min(l.sendBlocks, blocks/3))
		l.receives = min(l.receives, blocks-1-l.sendBlocks)
	}
	return l
}

// setUp creates the link's queues, takes metadata blocks and posts the
// receives. Given the pool's size as far as it can be locked, and the blocks
// in use, share says how many this connection may have.
func (c *conn) setUp(share func(capacity, used int) int) error {
	e := c.endpoint
	want := layout{receives: min(e.Receives, e.rdma.MaxRecvWR)}
	want.sendBlocks = max(minSendBlocks, min(want.receives/2, maxSendBlocks))
	traits, err := c.link.open(min(want.sendBlocks+maxReads, e.rdma.MaxSendWR), want.receives)
	if err != nil {
		return err
	}
	c.stream, c.software, c.domain = traits.stream, traits.software, traits.domain
	sends := min(traits.sends, e.rdma.MaxSendWR)
	want.receives = min(want.receives, traits.receives)
	want.sendBlocks = max(minSendBlocks, min(want.sendBlocks, sends*2/3))
	c.maxReads = min(maxReads, sends-want.sendBlocks)

	capacity := e.metadataPool.within(c.domain, e.MetadataBlockSize, 3)
	c.blocks = e.metadataPool.take(func(used int) int {
		return min(want.blocks(), max(minConnBlocks, share(capacity, used)))
	})
	if c.blocks < minConnBlocks {
		return errPoolSpent
	}
	for {
		c.layout = want.shrink(c.blocks)
		c.memory, err = c.domain.alloc(c.layout.blocks()*e.MetadataBlockSize, useLocal)
		if err == nil {
			break
		}
		if c.blocks == minConnBlocks {
			return fmt.Errorf("a connection needs %d blocks of %d bytes: %w", minConnBlocks, e.MetadataBlockSize, err)
		}
		fewer := max(minConnBlocks, c.blocks/2)
		e.metadataPool.give(c.blocks - fewer)
		c.blocks = fewer
	}
	c.sources = newWindow(e, c.domain, useSource)
	c.targets = newWindow(e, c.domain, useLocal)
	for i := range c.receives {
		c.consumed = append(c.consumed, c.block(i))
	}
	err = c.link.receive(c.consumed)
	c.consumed = c.consumed[:0]
	return err
}

// block returns a metadata block: first come the receives, then the send
// blocks, then the spare.
func (c *conn) block(i int) span {
	size := c.endpoint.MetadataBlockSize
	return span{c.memory, i * size, size}
}

func (c *conn) hello(calls, allowance int) []byte {
	var flags uint32
	if c.software {
		flags = helloWantsSums
	}
	return hello{
		blockSize: c.endpoint.MetadataBlockSize, receives: c.receives,
		calls: calls, maxMessage: c.endpoint.MaxMessageSize, allowance: allowance, flags: flags,
	}.encode()
}

// agree settles the connection's limits, given the peer's hello.
func (c *conn) agree(peer hello, calls int) {
	e := c.endpoint
	c.packetSize = min(e.MetadataBlockSize, peer.blockSize)
	c.maxMessage = min(e.MaxMessageSize, peer.maxMessage)
	c.maxCalls = min(calls, peer.calls)
	c.credits, c.peerReceives = peer.receives, peer.receives
	c.sendSums = peer.flags&helloWantsSums != 0

	c.info = c.link.describe()
	c.maxReadBytes, c.spinner.Budget = maxReads*chunkSize, cmp.Or(time.Duration(e.rdma.Spin), spin.DefaultBudget)
	if c.software {
		c.maxReadBytes, c.spinner.Budget = softwareReadPackets*c.info.MTU, cmp.Or(time.Duration(e.rdma.Spin), softwareSpin)
		c.spinner.Hold = softwareHold
	}
	c.info.Receives, c.info.PeerReceives = c.receives, c.peerReceives
	c.info.PacketSize, c.info.MaxCalls, c.info.MaxMessageSize = c.packetSize, c.maxCalls, c.maxMessage
}
