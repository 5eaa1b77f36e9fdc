//go:build linux

package pci

import (
	"bytes"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// An echo is a device whose registers all read as the last write.
type echo struct{ last []byte }

func (e *echo) ReadBAR(_ uint64, into []byte)  { copy(into, e.last) }
func (e *echo) WriteBAR(_ uint64, data []byte) { e.last = slices.Clone(data) }
func (e *echo) Configure(v [VendorSize]byte)   { e.last = v[:] }
func (e *echo) Reset()                         { e.last = nil }

// start runs a server, and returns QEMU's end of its socket, and its outcome.
func start(t *testing.T, server func(*net.UnixConn) error) (*net.UnixConn, <-chan error) {
	var ends [2]*net.UnixConn
	for i, fd := range check.Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i], _ = check.Must(net.FileConn(file)).(*net.UnixConn)
		file.Close()
	}
	t.Cleanup(func() { ends[0].Close() })
	done := make(chan error, 1)
	go func() {
		defer ends[1].Close()
		done <- server(ends[1])
	}()
	return ends[0], done
}

func TestProxyHoldsAMaskedInterrupt(t *testing.T) {
	f := NewFunction(Identity{})
	var qtest bytes.Buffer
	qemu, _ := start(t, func(conn *net.UnixConn) error { return f.ServeProxy(conn, &qtest, &echo{}) })
	call := func(command uint32, body ...uint32) {
		check.Must(qemu.Write(append(words(command, 0, uint32(4*len(body)), 0), words(body...)...)))
		check.Must(io.ReadFull(qemu, make([]byte, headerSize+8)))
	}
	const entry = msixTable + 3*msixEntrySize
	call(proxyConfigWrite, msixOffset+3, msixEnabled, 1)
	call(proxyBARWrite, entry, 0, 0xfee00000, 0, 8, 0)
	call(proxyBARWrite, entry+8, 0, 0x41, 0, 4, 0)
	f.Interrupt(3)
	if qtest.Len() > 0 {
		t.Errorf("a masked vector gives %q", &qtest)
	}
	call(proxyBARWrite, entry+entryControl, 0, 0, 0, 4, 0)
	f.mu.Lock()
	defer f.mu.Unlock()
	if got := qtest.String(); got != "writel 0xfee00000 0x41\n" {
		t.Errorf("once unmasked, it gives %q", got)
	}
}

func TestVFIO(t *testing.T) {
	f := NewFunction(Identity{Vendor: 0x1234, Device: 0x5678})
	defer f.Close()
	qemu, _ := start(t, func(conn *net.UnixConn) error { return f.ServeVFIO(conn, &echo{}) })
	call := func(command uint32, fd int, body ...uint32) []byte {
		var rights []byte
		if fd >= 0 {
			rights = unix.UnixRights(fd)
		}
		_, _, err := qemu.WriteMsgUnix(append(words(command<<16, uint32(headerSize+4*len(body)), 0, 0), words(body...)...), rights, nil)
		check.OK(t, err)
		header := make([]byte, headerSize)
		check.Must(io.ReadFull(qemu, header))
		reply := make([]byte, le.Uint32(header[4:])-headerSize)
		check.Must(io.ReadFull(qemu, reply))
		return reply
	}
	if got := call(vfioRead, -1, 0, 0, vfioConfigRegion, 4)[16:]; le.Uint32(got) != 0x56781234 {
		t.Errorf("the identity is %x", got)
	}
	call(vfioWrite, -1, 0x100, 0, vfioBARRegion, 4, 42)
	if got := call(vfioRead, -1, 0x100, 0, vfioBARRegion, 4)[16:]; le.Uint32(got) != 42 {
		t.Errorf("the register has %x", got)
	}

	ram := check.Must(unix.MemfdCreate("ram", unix.MFD_CLOEXEC))
	defer unix.Close(ram)
	check.Must(unix.Pwrite(ram, []byte("last"), 0x2000-4))
	call(vfioMap, ram, 32, 3, 0x1000, 0, 0x7000, 0, 0x1000, 0)
	if got := f.DMA(0x8000-4, 4); string(got) != "last" || f.DMA(0x8000-4, 5) != nil || f.DMA(0x7000-1, 2) != nil {
		t.Errorf("the end of the memory has %q, or there is more", got)
	}
	call(vfioUnmap, -1, 24, 0, 0x7000, 0, 0x1000, 0)
	if f.DMA(0x7000, 1) != nil {
		t.Error("the memory outlasts its mapping")
	}

	event := check.Must(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))
	defer unix.Close(event)
	f.Interrupt(2)
	call(vfioSetIRQs, event, 20, 0, vfioMSIX, 2, 1)
	if _, err := unix.Read(event, make([]byte, 8)); err != nil {
		t.Errorf("no interrupt came: %v", err)
	}
}

func FuzzServe(f *testing.F) {
	for command := range uint32(14) {
		body := bytes.Repeat([]byte{0xff}, 32)
		f.Add(append(words(command, 0, 32, 0), body...), false)
		f.Add(append(words(command<<16, headerSize+32, 0, 0), body...), true)
	}
	f.Fuzz(func(t *testing.T, stream []byte, vfio bool) {
		function := NewFunction(Identity{Vendor: 0x1234})
		qemu, done := start(t, func(conn *net.UnixConn) error {
			if vfio {
				return function.ServeVFIO(conn, &echo{})
			}
			return function.ServeProxy(conn, io.Discard, &echo{})
		})
		go func() {
			_, _ = qemu.Write(stream) // The server may hang up first.
			_ = qemu.CloseWrite()
		}()
		_, _ = io.Copy(io.Discard, qemu)
		if err := <-done; err != nil {
			t.Log("the server refuses it:", err)
		}
		if vendor := le.Uint16(function.config[:]); vendor != 0x1234 {
			t.Errorf("the vendor has become %#x", vendor)
		}
	})
}
