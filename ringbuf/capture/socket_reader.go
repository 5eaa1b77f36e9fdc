package capture

import (
	"encoding/binary"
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
