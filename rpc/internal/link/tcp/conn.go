package tcp

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc/internal/link"
)

type readBuffer [64 << 10]byte

// An idle connection holds no buffer.
var readBuffers = sync.Pool{New: func() any { return new(readBuffer) }}

// A conn is a link, and the source of a poller of its own: Go's runtime already
// polls all sockets together.
type conn struct {
	socket   net.Conn
	raw      syscall.RawConn
	client   bool
	counters *link.Counters
	port     link.Port
	poller   *link.Poller

	// The poller's.
	tryRead func(fd uintptr) bool
	buffer  *readBuffer // holds length bytes, if not nil
	length  int
	readErr error
	failed  bool
	stopped chan struct{}

	// The writer's.
	tryWrite func(fd uintptr) bool
	parts    [2][]byte
	written  int
	writeErr error
	full     atomic.Bool
	waiting  sync.WaitGroup
}

func newConn(socket net.Conn, client bool, counters *link.Counters) *conn {
	c := &conn{socket: socket, client: client, counters: counters, stopped: make(chan struct{})}
	tcp, _ := socket.(*net.TCPConn)
	c.raw, _ = tcp.SyscallConn() // it fails only for a nil socket
	c.tryRead, c.tryWrite = c.read, c.write
	return c
}

func (c *conn) Start(sink link.Sink) {
	c.poller = link.NewPoller(c, link.PollerConfig{Spin: -1, Client: c.client})
	c.port.Init(c.poller, sink, c.counters)
	c.poller.Start()
}

func (c *conn) Port() *link.Port { return &c.port }
func (c *conn) Bulk() link.Bulk  { return nil }
func (c *conn) Idle()            {}
func (c *conn) Arm()             {}
func (c *conn) Interrupt()       { close(c.stopped) }

func (c *conn) Info() link.Info {
	return link.Info{Local: c.socket.LocalAddr().String(), Remote: c.socket.RemoteAddr().String()}
}

// Sleep reads, and Poll delivers that: a system call is too slow to poll with.
func (c *conn) Sleep() {
	if c.failed {
		<-c.stopped
	} else if err := c.raw.Read(c.tryRead); err != nil {
		c.readErr = err
	}
}

func (c *conn) read(fd uintptr) (done bool) {
	buffer, _ := readBuffers.Get().(*readBuffer)
	n, err := unix.Read(int(fd), buffer[:])
	if n > 0 {
		c.buffer, c.length = buffer, n
		return true
	}
	readBuffers.Put(buffer)
	switch {
	case err == nil:
		c.readErr = io.EOF
	case errors.Is(err, unix.EAGAIN):
		return false
	case !errors.Is(err, unix.EINTR):
		c.readErr = err
	}
	return true
}

func (c *conn) Poll() bool {
	if c.readErr != nil && !c.failed {
		c.failed = true
		c.port.Sink().Fail(link.SocketError(c.readErr))
	}
	if c.buffer == nil {
		return false
	}
	c.port.Sink().Receive(c.buffer[:c.length])
	c.port.Found()
	readBuffers.Put(c.buffer)
	c.buffer = nil
	return true
}

// Write reports no error of the socket. The reader meets that too, after the
// replies that the peer had sent.
func (c *conn) Write(first, second []byte) (int, error) {
	size := len(first) + len(second)
	if size == 0 || c.full.Load() {
		return 0, nil
	}
	c.parts = [2][]byte{first, second}
	err := c.raw.Write(c.tryWrite)
	c.parts = [2][]byte{}
	if err != nil {
		return 0, err
	}
	c.counters.Sends.Add(1)
	if c.written < size {
		c.full.Store(true)
		if c.writeErr == nil || errors.Is(c.writeErr, unix.EAGAIN) || errors.Is(c.writeErr, unix.EINTR) {
			c.waiting.Go(c.awaitRoom)
		}
	}
	return c.written, nil
}

func (c *conn) write(fd uintptr) (done bool) {
	if len(c.parts[1]) == 0 {
		c.written, c.writeErr = unix.Write(int(fd), c.parts[0])
	} else {
		c.written, c.writeErr = unix.Writev(int(fd), c.parts[:])
	}
	c.written = max(c.written, 0)
	return true
}

func (c *conn) awaitRoom() {
	err := c.raw.Write(func(fd uintptr) bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		return ready != 0
	})
	if err == nil {
		c.full.Store(false)
		c.port.Sink().Resume()
	}
}

func (c *conn) Close() error {
	err := c.socket.Close()
	if c.poller != nil {
		c.poller.Close()
	}
	c.waiting.Wait()
	return err
}
