//go:build linux

package pci

import (
	"fmt"
	"io"
	"math"
	"net"
)

// The commands of QEMU's x-pci-proxy-dev. A header has the command at 0 and
// the size of the body at 8.
const (
	proxyMemoryMap = iota
	proxyReply
	proxyConfigWrite
	proxyConfigRead
	proxyBARWrite
	proxyBARRead
	proxyINTx
	proxyReset
)

const proxyMaxRegions = 8

var proxyBodySizes = map[uint32]int{
	proxyMemoryMap: 3 * 8 * proxyMaxRegions, proxyConfigWrite: 12, proxyConfigRead: 12, proxyBARWrite: 20, proxyBARRead: 20,
}

// ServeProxy is the device behind an x-pci-proxy-dev until QEMU hangs up.
// That protocol has no MSI-X, so an interrupt is a memory write by QEMU's
// qtest server, whose replies the caller must drain.
func (f *Function) ServeProxy(conn *net.UnixConn, qtest io.Writer, device Device) error {
	f.mu.Lock()
	f.signal = func(vector int) bool {
		address, data, ok := f.messageLocked(vector)
		if ok {
			_, _ = fmt.Fprintf(qtest, "writel %#x %#x\n", address, data) // It fails only once QEMU has gone.
		}
		return ok
	}
	f.mu.Unlock()
	bodySize := func(header []byte) uint64 { return le.Uint64(header[8:]) }
	return serve(conn, bodySize, func(m *message) error {
		command := le.Uint32(m.header[:])
		if len(m.body) < proxyBodySizes[command] {
			return errShort(command, m)
		}
		var reply [headerSize + 8]byte
		value := reply[headerSize:]
		switch command {
		case proxyMemoryMap:
			return f.mapProxyMemory(m)
		case proxyINTx:
			return nil
		case proxyConfigWrite:
			f.writeConfig(device, uint64(le.Uint32(m.body)), m.body[4:][:min(m.body[8], 4)])
		case proxyConfigRead:
			f.readConfig(uint64(le.Uint32(m.body)), value[:min(m.body[8], 4)])
		case proxyBARWrite:
			f.writeBAR(device, le.Uint64(m.body)%BARSize, m.body[8:][:min(m.body[16], 8)])
		case proxyBARRead:
			f.readBAR(device, le.Uint64(m.body)%BARSize, value[:min(m.body[16], 8)])
		case proxyReset:
			device.Reset()
		default:
			return fmt.Errorf("QEMU sent the unknown command %d", command)
		}
		le.PutUint32(reply[:], proxyReply)
		le.PutUint64(reply[8:], uint64(len(value)))
		_, err := conn.Write(reply[:])
		return err
	})
}

// mapProxyMemory replaces the whole map. The body has the regions' addresses,
// then their sizes, then their offsets in the files.
func (f *Function) mapProxyMemory(m *message) error {
	var regions []region
	for i, fd := range m.files[:min(len(m.files), proxyMaxRegions)] {
		column := func(n int) uint64 { return le.Uint64(m.body[8*(n*proxyMaxRegions+i):]) }
		r, err := f.open(fd, column(0), column(2), column(1))
		if err != nil {
			return err
		}
		regions = append(regions, r)
	}
	f.replace(0, math.MaxUint64, regions...)
	return nil
}
