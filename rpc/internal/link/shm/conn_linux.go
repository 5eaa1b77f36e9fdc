package shm

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/race"
)

// A conn is two rings, and a socket. A byte on the socket wakes the peer, and
// the socket's end is the peer's.
type conn struct {
	socket   *net.UnixConn
	raw      syscall.RawConn
	memory   []byte
	info     link.Info
	counters *link.Counters
	group    *group
	source   *source
	port     link.Port
	listener sync.WaitGroup

	out     ring        // the writer's
	blocked atomic.Bool // it waits for room
	active  atomic.Bool // the poller looks at the rings, or is about to
	ended   atomic.Bool // the socket has

	// Guarded by source.mu.
	in        ring
	idlePolls int
	closed    bool
}

func newConn(socket *net.UnixConn, memory []byte, g *group, info link.Info, counters *link.Counters) *conn {
	c := &conn{socket: socket, memory: memory, group: g, info: info, counters: counters}
	c.raw, _ = socket.SyscallConn() // it fails only for a nil socket
	c.in, c.out = ringsOf(memory)
	if g.client {
		c.in, c.out = c.out, c.in
	}
	c.source = g.join()
	return c
}

func (c *conn) Start(sink link.Sink) {
	c.port.Init(c.source.poller, sink, c.counters)
	c.source.activate(c)
	c.listener.Go(c.listen)
}

func (c *conn) Port() *link.Port { return &c.port }
func (c *conn) Bulk() link.Bulk  { return nil }
func (c *conn) Idle()            {}
func (c *conn) Info() link.Info  { return c.info }

// listen has the poller look at the rings after each byte on the socket.
func (c *conn) listen() {
	wakeUps := make([]byte, 16)
	for !c.ended.Load() {
		if _, err := c.socket.Read(wakeUps); err != nil {
			c.ended.Store(true)
		}
		c.source.activate(c)
	}
}

func (c *conn) Write(first, second []byte) (written int, err error) {
	size := len(first) + len(second)
	if size == 0 {
		return 0, nil
	}
	race.Release()
	asked := false
	for written < size {
		skip := min(written, len(first))
		n := c.out.write(first[skip:], second[written-skip:])
		written += n
		if n > 0 {
			asked = false
			continue
		}
		if asked {
			c.blocked.Store(true)
			break
		}
		// Ask first and then look again, as the reader makes room and then looks here.
		c.out.flags.writerWaits.Store(1)
		asked = true
	}
	if written > 0 {
		c.counters.Sends.Add(1)
		c.wakePeer()
	}
	if c.port.Sink() != nil && (c.group.client || written < size) {
		c.source.activate(c)
	}
	return written, nil
}

// sendWakeUp ignores errors: a socket that is full or has ended needs no further byte.
func sendWakeUp(fd uintptr) { _, _ = unix.Write(int(fd), wakeUp) }

var wakeUp = []byte{0}

func (c *conn) wakePeer() {
	asleep := &c.out.flags.readerAsleep
	if asleep.Load() == 0 || asleep.Swap(0) == 0 {
		return
	}
	_ = c.raw.Control(sendWakeUp)
}

// hasRoom tells whether the reader has made the room that the writer waits for.
func (c *conn) hasRoom() bool { return c.blocked.Load() && c.out.flags.writerWaits.Load() == 0 }

func (c *conn) pendingLocked() bool {
	return c.in.lengthAt(c.in.position).Load() != 0 || c.hasRoom() || c.ended.Load()
}

// deliverLocked passes on up to half a ring, so that other links get their turn.
func (c *conn) deliverLocked() {
	ended := c.ended.Load() // before the ring, so that no last record is missed
	if c.hasRoom() {
		c.blocked.Store(false)
	}
	c.port.Found()
	for start := c.in.position; c.in.position-start < uint64(len(c.in.data)/2); {
		record, err := c.in.next()
		if record == nil && ended {
			err = link.ErrPeerClosed
		}
		if err != nil {
			c.closed = true
			c.port.Sink().Fail(err)
			return
		}
		if record == nil {
			break
		}
		race.Acquire()
		c.port.Sink().Receive(record)
	}
	if c.in.done() {
		c.wakePeer()
	}
}

func (c *conn) Close() error {
	c.source.mu.Lock()
	c.closed = true
	c.source.mu.Unlock()
	err := c.socket.Close()
	c.listener.Wait()
	c.group.leave(c.source)
	return errors.Join(err, unix.Munmap(c.memory))
}
