//go:build linux

package pci

import (
	"fmt"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// The commands of vfio-user. A header has an id at 0, the command at 2, the
// size with the header at 4, flags at 8 and an errno at 12.
const (
	vfioVersion    = 1
	vfioMap        = 2
	vfioUnmap      = 3
	vfioDeviceInfo = 4
	vfioRegionInfo = 5
	vfioIRQInfo    = 7
	vfioSetIRQs    = 8
	vfioRead       = 9
	vfioWrite      = 10
	vfioReset      = 13

	vfioIsReply = 0x01
	vfioNoReply = 0x10
	vfioIsError = 0x20
)

// The numbers of linux/vfio.h for a PCI device.
const (
	vfioBARRegion    = 0
	vfioConfigRegion = 7
	vfioRegions      = 9
	vfioMSIX         = 2
	vfioIRQKinds     = 5
)

var vfioBodySizes = map[uint16]int{
	vfioVersion: 4, vfioMap: 32, vfioUnmap: 24, vfioRegionInfo: 12, vfioIRQInfo: 12, vfioSetIRQs: 20, vfioRead: 16, vfioWrite: 16,
}

type vfioServer struct {
	*Function
	device   Device
	eventFDs map[int]int // by vector; guarded by mu
}

// ServeVFIO is the device behind a vfio-user-pci until QEMU hangs up. QEMU keeps
// the MSI-X table itself, and an interrupt is a write to an eventfd.
func (f *Function) ServeVFIO(conn *net.UnixConn, device Device) error {
	s := &vfioServer{Function: f, device: device, eventFDs: map[int]int{}}
	f.mu.Lock()
	f.signal = func(vector int) bool {
		fd, ok := s.eventFDs[vector]
		if ok {
			_, _ = unix.Write(fd, le.AppendUint64(nil, 1)) // It fails only if an interrupt is waiting anyway.
		}
		return ok
	}
	f.mu.Unlock()
	defer s.setEventFDs(0, Vectors, nil)
	bodySize := func(header []byte) uint64 { return uint64(le.Uint32(header[4:]) - headerSize) }
	return serve(conn, bodySize, func(m *message) error {
		body, known, err := s.handle(m)
		if err != nil || le.Uint32(m.header[8:])&vfioNoReply != 0 {
			return err
		}
		reply := words(le.Uint32(m.header[:]), uint32(headerSize+len(body)), vfioIsReply, 0)
		if !known {
			copy(reply[8:], words(vfioIsReply|vfioIsError, uint32(unix.ENOSYS)))
		}
		_, err = conn.Write(append(reply, body...))
		return err
	})
}

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = le.AppendUint32(b, v)
	}
	return b
}

func (s *vfioServer) handle(m *message) (reply []byte, known bool, err error) {
	command := le.Uint16(m.header[2:])
	if len(m.body) < vfioBodySizes[command] {
		return nil, true, errShort(uint32(command), m)
	}
	switch command {
	case vfioVersion:
		reply = fmt.Appendf(slices.Clone(m.body[:4]), `{"capabilities":{"max_msg_fds":%d,"max_data_xfer_size":%d}}`+"\x00", maxFiles, maxBodySize/2)
	case vfioMap:
		err = s.mapMemory(m)
	case vfioUnmap:
		s.replace(le.Uint64(m.body[8:]), le.Uint64(m.body[16:]))
		reply = m.body
	case vfioDeviceInfo:
		const resettablePCI = 3
		reply = words(16, resettablePCI, vfioRegions, vfioIRQKinds)
	case vfioRegionInfo:
		reply = regionInfo(le.Uint32(m.body[8:]))
	case vfioIRQInfo:
		const takesEventFDs = 1
		kind := le.Uint32(m.body[8:])
		reply = words(16, takesEventFDs, kind, map[uint32]uint32{vfioMSIX: Vectors}[kind])
	case vfioSetIRQs:
		s.setIRQs(m)
	case vfioRead:
		reply = append(slices.Clone(m.body[:16]), s.read(m)...)
	case vfioWrite:
		s.write(m)
		reply = m.body[:16]
	case vfioReset:
		s.device.Reset()
	default:
		return nil, false, nil
	}
	return reply, true, err
}

func (s *vfioServer) mapMemory(m *message) error {
	if len(m.files) == 0 {
		return nil // A ROM, which no device needs.
	}
	offset := le.Uint64(m.body[8:])
	address, size := le.Uint64(m.body[16:]), le.Uint64(m.body[24:])
	r, err := s.open(m.files[0], address, offset, size)
	if err == nil {
		s.replace(address, size, r)
	}
	return err
}

func regionInfo(index uint32) []byte {
	const readWrite = 3
	size, exists := map[uint32]uint32{vfioBARRegion: BARSize, vfioConfigRegion: configSize}[index]
	var flags uint32
	if exists {
		flags = readWrite
	}
	return words(32, flags, index, 0, size, 0, 0, 0)
}

func (s *vfioServer) setIRQs(m *message) {
	if le.Uint32(m.body[8:]) != vfioMSIX {
		return
	}
	first, count := int(le.Uint32(m.body[12:])), int(le.Uint32(m.body[16:]))
	if count == 0 {
		first, count = 0, Vectors
	}
	m.files = s.setEventFDs(first, count, m.files)
}

// setEventFDs gives some vectors new eventfds or none, and returns the fds left over.
func (s *vfioServer) setEventFDs(first, count int, fds []int) []int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for vector := first; vector < min(first+count, Vectors); vector++ {
		if old, ok := s.eventFDs[vector]; ok {
			_ = unix.Close(old) // An eventfd holds no data.
			delete(s.eventFDs, vector)
		}
		if len(fds) > 0 {
			s.eventFDs[vector] = fds[0]
			fds = fds[1:]
		}
	}
	s.raisePendingLocked()
	return fds
}

func (s *vfioServer) read(m *message) []byte {
	data := make([]byte, min(le.Uint32(m.body[12:]), maxBodySize))
	switch offset := le.Uint64(m.body); le.Uint32(m.body[8:]) {
	case vfioConfigRegion:
		s.readConfig(offset, data)
	case vfioBARRegion:
		s.readBAR(s.device, offset, data)
	}
	return data
}

func (s *vfioServer) write(m *message) {
	switch offset := le.Uint64(m.body); le.Uint32(m.body[8:]) {
	case vfioConfigRegion:
		s.writeConfig(s.device, offset, m.body[16:])
	case vfioBARRegion:
		s.writeBAR(s.device, offset, m.body[16:])
	}
}
