package rpc

// The tcp:// transport: the same packets, each led by its length.

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

type tcpNetwork struct{}

// checkHostPort refuses an address that is not HOST:PORT.
func checkHostPort(address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil && port == "" {
		err = errors.New("the port is missing")
	}
	if err == nil {
		_, err = net.DefaultResolver.LookupPort(context.Background(), "tcp", port)
	}
	if err != nil {
		return fmt.Errorf("%w: want HOST:PORT: %w", ErrBadURL, err)
	}
	return nil
}

type tcpDialer struct {
	net.Dialer
	address string
}

func (tcpNetwork) newDialer(address string, source netip.Addr, cfg RDMAConfig) (dialer, error) {
	d := &tcpDialer{Dialer: net.Dialer{Timeout: time.Duration(cfg.CMEventTimeout)}, address: address}
	if source.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	return d, checkHostPort(address)
}

func (d *tcpDialer) dial(ctx context.Context) (activeLink, error) {
	socket, err := d.DialContext(ctx, "tcp", d.address)
	if err != nil {
		return nil, err
	}
	return newTCPLink(socket, d.Timeout), nil
}

func (d *tcpDialer) close() error { return nil }

type tcpListener struct {
	listener *net.TCPListener
	timeout  time.Duration
}

func (tcpNetwork) listen(ctx context.Context, address string, server *Server) (linkListener, error) {
	if err := checkHostPort(address); err != nil {
		return nil, err
	}
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	listener, _ := l.(*net.TCPListener)
	return &tcpListener{listener, time.Duration(server.endpoint.rdma.CMEventTimeout)}, nil
}

func (l *tcpListener) accept(ctx context.Context) (passiveLink, error) {
	defer context.AfterFunc(ctx, func() { _ = l.listener.SetDeadline(epoch) })()
	socket, err := l.listener.Accept()
	if err != nil {
		return nil, err
	}
	return newTCPLink(socket, l.timeout), nil
}

func (l *tcpListener) address() string { return l.listener.Addr().String() }

func (l *tcpListener) close() error { return l.listener.Close() }

const (
	tcpLengthSize = 4
	tcpReadSize   = 64 << 10

	// maxTCPBacklog is beyond what credits let a sender get ahead by.
	maxTCPBacklog = 256 << 20
)

type tcpLink struct {
	socket  net.Conn
	timeout time.Duration // of the handshake

	// The driver's.
	reader   *bufio.Reader
	receives queue[span]

	// post never blocks: what the socket won't take at once goes to backlog,
	// which a goroutine writes.
	raw      syscall.RawConn
	tryWrite func(fd uintptr) bool
	outgoing []byte
	written  int

	mu      sync.Mutex
	backlog []byte
	writing bool
	writer  sync.WaitGroup
}

func newTCPLink(socket net.Conn, timeout time.Duration) *tcpLink {
	l := &tcpLink{socket: socket, timeout: timeout, reader: bufio.NewReaderSize(socket, tcpReadSize)}
	if tcp, ok := socket.(syscall.Conn); ok {
		l.raw, _ = tcp.SyscallConn()
	}
	l.tryWrite = func(fd uintptr) bool {
		n, _ := syscall.Write(int(fd), l.outgoing) // the goroutine meets any error again
		l.written = max(n, 0)
		return true
	}
	return l
}

func (l *tcpLink) open(sends, receives int) (linkTraits, error) {
	return linkTraits{domain: heapDomain{}, sends: sends, receives: receives, stream: true}, nil
}

// shake runs a step of the handshake under ctx and the link's timeout.
func (l *tcpLink) shake(ctx context.Context, step func() error) error {
	_ = l.socket.SetDeadline(time.Now().Add(l.timeout))
	stop := context.AfterFunc(ctx, l.interrupt)
	err := step()
	switch {
	case !stop():
		return fmt.Errorf("the handshake: %w", ctx.Err())
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("no handshake within %v (poll_cm_event_timeout_us): %w", l.timeout, err)
	case err != nil:
		return fmt.Errorf("the handshake: %w", socketError(err))
	}
	return l.socket.SetDeadline(time.Time{})
}

// readHello reads a hello or a refusal, or enough to tell that it is neither.
func (l *tcpLink) readHello() ([]byte, error) {
	preamble, err := l.reader.Peek(preambleSize)
	if err != nil {
		return nil, err
	}
	size := preambleSize
	if string(preamble[:4]) == protocolMagic {
		if text := int(le.Uint16(preamble[6:])); text > 0 {
			size += text
		} else if le.Uint16(preamble[4:]) == protocolVersion {
			size = helloSize
		}
	}
	b := make([]byte, size)
	_, err = io.ReadFull(l.reader, b)
	return b, err
}

func (l *tcpLink) connect(ctx context.Context, hello []byte) (answer []byte, err error) {
	err = l.shake(ctx, func() error {
		if _, err = l.socket.Write(hello); err == nil {
			answer, err = l.readHello()
		}
		return err
	})
	return answer, err
}

func (l *tcpLink) hello(ctx context.Context) (hello []byte, err error) {
	err = l.shake(ctx, func() error {
		hello, err = l.readHello()
		return err
	})
	return hello, err
}

// accept and reject write a few bytes to an empty socket, which can't block.
func (l *tcpLink) accept(_ context.Context, hello []byte) error {
	_, err := l.socket.Write(hello)
	return err
}

func (l *tcpLink) reject(refusal []byte) { _, _ = l.socket.Write(refusal) }

func (l *tcpLink) receive(blocks []span) error {
	for _, block := range blocks {
		l.receives.push(block)
	}
	return nil
}

func (l *tcpLink) post(ops []op) error {
	l.outgoing, l.written = l.outgoing[:0], 0
	for i := range ops {
		packet := ops[i].local.bytes()
		l.outgoing = append(le.AppendUint32(l.outgoing, uint32(len(packet))), packet...)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.writing && l.raw != nil {
		if err := l.raw.Write(l.tryWrite); err != nil || l.written == len(l.outgoing) {
			return err
		}
	}
	if len(l.backlog) > maxTCPBacklog {
		return violation("credits were returned for packets that were not read")
	}
	l.backlog = append(l.backlog, l.outgoing[l.written:]...)
	if !l.writing {
		l.writing = true
		l.writer.Go(l.writeBacklog)
	}
	return nil
}

func (l *tcpLink) writeBacklog() {
	var b []byte
	for {
		l.mu.Lock()
		b, l.backlog = l.backlog, b[:0]
		l.writing = len(b) > 0
		l.mu.Unlock()
		if len(b) == 0 {
			return
		}
		if _, err := l.socket.Write(b); err != nil {
			return // the reader fails too, after what the peer had sent
		}
	}
}

func (l *tcpLink) poll(events []event) (n int, err error) {
	for n < len(events) && l.receives.len() > 0 && l.reader.Buffered() >= tcpLengthSize {
		prefix, _ := l.reader.Peek(tcpLengthSize)
		if l.reader.Buffered() < tcpLengthSize+int(le.Uint32(prefix)) {
			break
		}
		if err := l.readPacket(&events[n]); err != nil {
			return n, err
		}
		n++
	}
	return n, nil
}

func (l *tcpLink) wait(events []event) (int, error) {
	if err := l.readPacket(&events[0]); err != nil {
		return 0, socketError(err)
	}
	n, err := l.poll(events[1:])
	return 1 + n, err
}

func (l *tcpLink) readPacket(ev *event) error {
	prefix, err := l.reader.Peek(tcpLengthSize)
	if err != nil {
		return err
	}
	size, block := int(le.Uint32(prefix)), l.receives.pop()
	if size > block.length {
		return violation("a packet of %d bytes, for a receive of %d", size, block.length)
	}
	_, _ = l.reader.Discard(tcpLengthSize)
	*ev = event{kind: eventReceived, length: size}
	_, err = io.ReadFull(l.reader, block.bytes()[:size])
	return err
}

func socketError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		return errPeerClosed
	}
	return err
}

func (l *tcpLink) interrupt() { _ = l.socket.SetDeadline(epoch) }

func (l *tcpLink) close() error {
	err := l.socket.Close()
	l.writer.Wait()
	return err
}

func (l *tcpLink) free() error { return nil }

func (l *tcpLink) describe() ConnectionInfo {
	return ConnectionInfo{Local: l.socket.LocalAddr().String(), Remote: l.socket.RemoteAddr().String()}
}

// heapDomain gives out plain memory.
type heapDomain struct{}

func (heapDomain) alloc(size int, _ memoryUse) (*region, error) {
	return &region{buf: make([]byte, size)}, nil
}

func (heapDomain) register(buf []byte) (*region, error) { return &region{buf: buf}, nil }

func (heapDomain) lockLimit() int { return math.MaxInt }
