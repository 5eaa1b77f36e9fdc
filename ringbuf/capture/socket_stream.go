package capture

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A socket is read up to so many datagrams at a time. The kernel may join
	// packets of one size into a datagram of up to 64 KiB.
	socketBatch    = 32
	minSocketBatch = 8

	// Long datagrams are read fewer at a time, so that they stay in the cache.
	cachedBytes = 256 << 10

	// A datagram's slot has room for a frame header before it. Its size is no
	// power of two, so that the slots don't compete for the same cache lines.
	slotHeadroom = 64
	slotSize     = slotHeadroom + 64<<10 + 1024

	// socketRound is the most packets placed before blocks are published.
	socketRound = 256
)

// message is struct mmsghdr.
type message struct {
	header unix.Msghdr
	length uint32
}

// control has room for what the kernel says of a datagram: when it arrived, and
// the size of the packets joined in it.
type control [8]uint64

// A socketReader yields one socket's packets. What it has read outlasts an
// observation, so the next can begin with the very next packet.
type socketReader struct {
	*socket
	receiver *Receiver

	memory   []byte
	messages []message
	vectors  []unix.Iovec
	senders  []unix.RawSockaddrInet4
	controls []control

	count, index int           // datagrams read, and the current one
	offset, size int           // of the next packet in that
	clockShift   time.Duration // from the kernel's stamps to steadyNow

	backlog bool // the last read filled its batch
	next    receivedPacket
	ready   bool // next is a packet
}

func newSocketReader(r *Receiver, address int) *socketReader {
	batch := max(socketBatch/len(r.sockets), minSocketBatch)
	s := &socketReader{
		socket: r.sockets[address], receiver: r, memory: make([]byte, batch*slotSize), messages: make([]message, batch),
		vectors: make([]unix.Iovec, batch), senders: make([]unix.RawSockaddrInet4, batch), controls: make([]control, batch),
	}
	clear(s.memory) // so that the first packets wait for no page faults
	s.next.address = address
	for i := range batch {
		s.vectors[i] = unix.Iovec{Base: &s.memory[i*slotSize+slotHeadroom], Len: slotSize - slotHeadroom}
		s.messages[i].header = unix.Msghdr{
			Iov: &s.vectors[i], Iovlen: 1, Control: (*byte)(unsafe.Pointer(&s.controls[i])), Controllen: uint64(unsafe.Sizeof(control{})),
		}
		if r.cfg.Frames {
			s.messages[i].header.Name = (*byte)(unsafe.Pointer(&s.senders[i]))
			s.messages[i].header.Namelen = unix.SizeofSockaddrInet4
		}
	}
	return s
}

// receive reads what has arrived, once the last packets have been taken.
func (s *socketReader) receive() error {
	for i := range s.count {
		s.messages[i].header.Controllen = uint64(unsafe.Sizeof(control{}))
	}
	s.count, s.index = 0, 0
	batch := min(len(s.messages), cachedBytes/max(int(s.messages[0].length), 1))
	s.backlog = false
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.messages[0])), uintptr(batch), unix.MSG_DONTWAIT, 0, 0)
	if errno == unix.EAGAIN || errno == unix.EINTR {
		return nil
	} else if errno != 0 {
		return os.NewSyscallError("recvmmsg", errno)
	}
	now := time.Now()
	s.clockShift = now.Sub(steadyZero) - time.Duration(now.UnixNano())
	s.count = int(n)
	s.backlog = s.count == batch
	s.advance()
	return nil
}

// advance makes the packet after next the next.
func (s *socketReader) advance() {
	s.ready = s.index < s.count
	if !s.ready {
		return
	}
	total := int(s.messages[s.index].length)
	if s.offset == 0 {
		s.size = total
		s.readControl()
	}
	start, length := s.index*slotSize+slotHeadroom+s.offset, min(s.size, total-s.offset)
	packet := s.memory[start : start+length]
	stored := packet[min(s.receiver.cfg.Strip, length):]
	if s.receiver.cfg.Frames { // over the end of the packet before, which has been placed
		stored = s.memory[start-FrameHeaderSize : start+length]
		putFrameHeader(stored, s.sender(), s.addr, length)
	}
	s.receiver.read(&s.next, length, packet, stored)
	s.offset += length
	if s.offset == total {
		s.offset = 0
		s.index++
	}
}

// readControl walks the control messages in place, since x/sys would allocate.
func (s *socketReader) readControl() {
	rest := s.controls[s.index][:s.messages[s.index].header.Controllen/8]
	const headWords = unix.SizeofCmsghdr / 8
	for len(rest) > headWords {
		head, value := (*unix.Cmsghdr)(unsafe.Pointer(&rest[0])), unsafe.Pointer(&rest[headWords])
		switch {
		case head.Level == unix.SOL_UDP && head.Type == unix.UDP_GRO:
			s.size = int(*(*int32)(value))
		case head.Level == unix.SOL_SOCKET && head.Type == unix.SCM_TIMESTAMPNS:
			s.next.Arrived = time.Duration((*unix.Timespec)(value).Nano()) + s.clockShift
		}
		rest = rest[min(int(head.Len+7)/8, len(rest)):]
	}
}

func (s *socketReader) sender() netip.AddrPort {
	from := &s.senders[s.index]
	port := (*[2]byte)(unsafe.Pointer(&from.Port)) // already in network order
	return netip.AddrPortFrom(netip.AddrFrom4(from.Addr), binary.BigEndian.Uint16(port[:]))
}

// A socketStream takes packets from UDP sockets. It merges them by time, so
// that a backlog in one socket doesn't make another's packets late.
type socketStream struct {
	*assembler
	polls []unix.PollFd // by reader
}

func newSocketStream(r *Receiver) (stream, error) {
	s := &socketStream{assembler: newAssembler(r, 1, nil), polls: make([]unix.PollFd, len(r.readers))}
	strays := r.strays
	r.strays = nil
	for _, packet := range strays {
		if err := s.take(&receivedPacket{Packet: packet}); err != nil {
			return nil, err
		}
	}
	clear(s.addresses) // strays don't say where they came to
	s.heard = time.Now()
	return s, nil
}

func (s *socketStream) state() (ended, hasRoom bool) { return s.ended, !s.placer.Backlogged() }

func (s *socketStream) step(ctx context.Context, wait bool) (bool, error) {
	if s.placer.Backlogged() {
		if err := s.sink.await(s.ticker.next(ctx)); err != nil {
			return false, err
		}
		return true, s.advance(ctx, true)
	}
	if err := s.receive(wait); err != nil {
		return false, err
	}
	taken := 0
	for taken < socketRound && !s.ended && !s.placer.Backlogged() && s.placer.Broken() == nil {
		reader := s.earliest()
		if reader == nil {
			break
		}
		taken++
		if err := s.take(&reader.next); err != nil {
			return true, err
		}
		reader.advance()
		if !reader.ready { // its socket may have more, from before the others' packets
			break
		}
	}
	return taken > 0, s.advance(ctx, taken > 0)
}

func (s *socketStream) take(p *receivedPacket) error {
	if ok, err := s.admit(p); !ok {
		return err
	}
	err := s.placer.Put(&p.Packet)
	s.noteSending(p.address)
	return err
}

// receive reads each socket whose packets have all been taken. If wait is set
// and there are none at all, it waits for a tick at most.
func (s *socketStream) receive(wait bool) error {
	if only := s.readers[0]; len(s.readers) == 1 && !only.ready && only.backlog { // spare a busy socket the poll
		if err := only.receive(); only.ready || err != nil {
			return err
		}
	}
	for {
		var timeout unix.Timespec
		if wait && s.earliest() == nil {
			timeout = unix.NsecToTimespec(int64(tick))
		}
		found, err := s.poll(&timeout)
		if !found || err != nil {
			return err
		}
		wait = false
	}
}

// poll reads the sockets that are due and have packets, and reports whether
// there were any.
func (s *socketStream) poll(timeout *unix.Timespec) (found bool, err error) {
	due := false
	for i, reader := range s.readers {
		s.polls[i] = unix.PollFd{Fd: -1}
		if !reader.ready {
			s.polls[i] = unix.PollFd{Fd: int32(reader.fd), Events: unix.POLLIN}
			due = true
		}
	}
	if !due {
		return false, nil
	}
	if _, err := unix.Ppoll(s.polls, timeout, nil); err != nil && !errors.Is(err, unix.EINTR) {
		return false, os.NewSyscallError("ppoll", err)
	}
	for i, reader := range s.readers {
		if s.polls[i].Revents == 0 {
			continue
		}
		if err := reader.receive(); err != nil {
			return false, err
		}
		found = found || reader.ready
	}
	return found, nil
}

// earliest returns the reader whose packet is to be taken next, if any has one.
func (s *socketStream) earliest() *socketReader {
	var best *socketReader
	for _, reader := range s.readers {
		switch {
		case !reader.ready:
		case reader.next.err != nil:
			return reader
		case best == nil || int64((reader.next.Number-best.next.Number)<<(64-best.next.Bits)) < 0:
			best = reader
		}
	}
	return best
}

func (s *socketStream) finish(ctx context.Context) error {
	if !s.cfg.Single && errors.Is(s.explainBreak(s.placer.Broken()), errNewStream) {
		s.strays = s.placer.TakeStrays()
	}
	return s.assembler.finish(ctx)
}
