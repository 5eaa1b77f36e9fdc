package spead_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/internal/testkit/ringtest/loopback"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/spead"
)

const heapSize = 3000

var small = ringbuf.Config{BlockSize: 4 * heapSize, Blocks: 8}

func start(t *testing.T, stream spead.Stream, header string) *loopback.Station {
	t.Helper()
	cfg := capture.Config{Header: ringtest.Header(t, header)}
	check.OK(t, stream.Configure(&cfg))
	return loopback.Start(t, small, cfg)
}

func encode(t testing.TB, stream spead.Stream, data []byte) [][]byte {
	cfg := capture.SendConfig{Mode: capture.ModeUDP, PacketSize: 1000 + 8*(7+len(stream.Items))}
	check.OK(t, stream.ConfigureSender(&cfg))
	return loopback.Encode(cfg, data)
}

func TestHeapsArePlacedByTimeItemsAndOffset(t *testing.T) {
	for _, bits := range []int{40, 48} {
		stream := spead.Stream{
			HeapSize: heapSize, Step: 4096, First: new(uint64(1<<bits - 2*4096)), AddressBits: bits, // wraps
			Items: []spead.Item{{ID: 0x4101, Values: []uint64{9, 2}}, {ID: 0x4103, Values: []uint64{0, 256, 512}}},
		}
		data := ringtest.Data(1, 5*6*heapSize)
		packets := encode(t, stream, data)
		if want := []byte{0x53, 4, byte(8 - bits/8), byte(bits / 8), 0, 0, 0, 8}; !bytes.HasPrefix(packets[0], want) {
			t.Errorf("a packet begins with %x", packets[0][:8])
		}
		for step := range slices.Chunk(packets[:90], 18) {
			slices.Reverse(step)
		}
		s := start(t, stream, "")
		s.Send(slices.Concat(packets[:1], packets[2:21], packets[24:], packets[30:31])...) // a packet and a heap are lost
		clear(data[16000:17000])
		clear(data[30000:33000])
		s.Next().Want(t, data, 16000, 1000, 30000, 3000)
		if got := s.Stats(); got.Packets != 86 {
			t.Errorf("%+v", got)
		}
	}
}

func TestLateJoinIsAtItsTrueOffset(t *testing.T) {
	stream := spead.Stream{HeapSize: heapSize, Step: 512, First: new(uint64(1<<47 + 512))}
	data := ringtest.Data(1, 2*heapSize)
	packets := encode(t, stream, data)
	stream.First = new(uint64)
	s := start(t, stream, "UTC_START 2024-05-06-07:08:09")
	s.Send(packets...)
	o := s.Next()
	o.WantStart(t, "2024-05-06-07:08:09", (1<<38+1)*heapSize)
	o.Want(t, data)
}

// Unless told to repeat them, spead2 puts a heap's items in its first packet only.
func TestItemsInTheFirstPacketOnly(t *testing.T) {
	stream, data := spead.Stream{HeapSize: heapSize}, ringtest.Data(1, 3*heapSize)
	packets := encode(t, stream, data)
	for i, p := range packets[:9] {
		if i%3 > 0 {
			p[7] = 4
			packets[i] = slices.Delete(p, 40, 56)
		}
	}
	s := start(t, stream, "")
	s.Send(slices.Delete(packets, 3, 4)...)
	clear(data[heapSize : 2*heapSize])
	s.Next().Want(t, data, heapSize, heapSize)
}

// Firmware that sends a heap in one packet may leave out its size and offset,
// and even the pointer to its data.
func TestBareHeaps(t *testing.T) {
	stream, data := spead.Stream{HeapSize: 1000}, ringtest.Data(1, 2000)
	packets := encode(t, stream, data)
	packets[0], packets[1] = slices.Delete(packets[0], 16, 32), slices.Delete(packets[1], 48, 56)
	packets[0][7], packets[1][7] = 4, 5
	s := start(t, stream, "")
	s.Send(packets...)
	s.Next().Want(t, data)
}

// spead2Data returns what spead2_send --verify sends: C++'s minstd_rand.
func spead2Data(size int) (data []byte) {
	for x := uint64(48271); len(data) < size; x = x * 48271 % (1<<31 - 1) {
		data = binary.BigEndian.AppendUint32(data, uint32(x))
	}
	return data
}

func spead2(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("%s is not on PATH", name)
	}
	return exec.CommandContext(ringtest.Context(t), path, args...)
}

// Its first heap has a descriptor, and its packets are joined by the kernel.
func TestSpead2AsTheSender(t *testing.T) {
	for _, flavour := range [][]string{{"--addr-bits", "40"}, {"--addr-bits", "48", "--packet", "1100"}, {"--packet", "9000", "--items", "3"}} {
		send := spead2(t, "spead2_send", append(flavour, "--heap-size", "3000", "--heaps", "25", "--verify")...)
		s := start(t, spead.Stream{HeapSize: heapSize, Timestamp: spead.HeapCounter}, "")
		send.Args = append(send.Args, s.Addr().String())
		if output, err := send.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		s.Next().Want(t, spead2Data(25*heapSize))
	}
}

// startSpead2Receiver returns its address, and a wait for what it prints.
func startSpead2Receiver(t testing.TB, args ...string) (address string, wait func() (string, *os.ProcessState)) {
	free := check.Must(net.ListenPacket("udp4", loopback.Address))
	address = free.LocalAddr().String()
	check.OK(t, free.Close())
	var output strings.Builder
	receive := spead2(t, "spead2_recv", append(args, address)...)
	receive.Stdout, receive.Stderr = &output, &output
	check.OK(t, receive.Start())
	wait = sync.OnceValues(func() (string, *os.ProcessState) {
		_ = receive.Wait() // the state says how it ended
		return output.String(), receive.ProcessState
	})
	t.Cleanup(func() { wait() })
	bound := fmt.Sprintf("0100007F:%04X", netip.MustParseAddrPort(address).Port())
	check.Eventually(t, "spead2_recv listens", func() bool { return bytes.Contains(check.Must(os.ReadFile("/proc/net/udp")), []byte(bound)) })
	return address, wait
}

func TestSpead2AsTheReceiver(t *testing.T) {
	for _, bits := range []int{40, 48} {
		address, wait := startSpead2Receiver(t)
		stream := spead.Stream{HeapSize: heapSize, Step: 0x100, AddressBits: bits, Items: []spead.Item{{ID: 0x4101, Values: []uint64{0x3f, 5}}}}
		cfg := capture.SendConfig{Mode: capture.ModeUDP}
		check.OK(t, stream.ConfigureSender(&cfg))
		check.Must(capture.Send(t.Context(), address, bytes.NewReader(make([]byte, 6*heapSize)), cfg))
		output, _ := wait()
		for _, want := range []string{"Received 6 heaps", "= 0x200\n", "= 0x3f\n", "0x4300 = [3000 bytes]"} {
			if !strings.Contains(output, want) {
				t.Errorf("no %q in:\n%s", want, output)
			}
		}
	}
}

func FuzzPacket(f *testing.F) {
	stream := spead.Stream{HeapSize: 16, Items: []spead.Item{{ID: 0x4101, Values: []uint64{1, 2}}}}
	for _, packet := range encode(f, stream, make([]byte, 32)) {
		f.Add(packet)
	}
	var cfg capture.Config
	check.OK(f, stream.Configure(&cfg))
	f.Fuzz(func(t *testing.T, packet []byte) {
		at, err := cfg.Format.Locate(packet, 0)
		if err == nil && (at.Place > 1 || at.Offset < 0 || len(at.Payload) == 0 || at.Offset+len(at.Payload) > 16) {
			t.Errorf("%x is at %+v", packet, at)
		}
	})
}
