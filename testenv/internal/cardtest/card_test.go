//go:build linux

package cardtest

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) {
	if err := os.Setenv("GOVERBS_CARD", cmp.Or(os.Getenv("GOVERBS_CARD"), "mlx5")); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

func cards(t *testing.T) (a, b testenv.Device) {
	a, b = testenv.Devices()
	if os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("the user asked for the host's devices")
	}
	if a.Name != "mlx5_0" || b.Name != "mlx5_1" || !a.IsEmulatedCard() || !b.IsEmulatedCard() {
		t.Fatalf("the devices are %v and %v", a, b)
	}
	return a, b
}

// runPair runs both ends of a tool that meets over TCP, and returns all that they print.
func runPair(t *testing.T, command string) string {
	t.Helper()
	a, b := cards(t)
	words := strings.Fields(command)
	on := func(d testenv.Device) []string {
		return slices.Concat(words[1:], []string{strconv.Itoa(d.GIDIndex(t, d.IPv4)), "-d", d.Name})
	}
	server := peertools.StartServer(t, words[0], on(b)...)
	client := testenv.Run(t, testenv.Command{Path: words[0], Args: append(on(a), "127.0.0.1")})
	return client.Stdout + peertools.Output(t, server)
}

func TestCPrograms(t *testing.T) {
	for _, c := range []struct {
		command, want string // The command ends with its flag for the GID's index.
		short         bool
	}{
		{"ibv_rc_pingpong -n 20 -s 10000 -c -e -g", "20 iters in", true},
		{"ibv_uc_pingpong -n 20 -s 10000 -c -e -g", "20 iters in", true},
		{"ibv_ud_pingpong -n 20 -c -e -g", "20 iters in", true},
		{"ibv_srq_pingpong -n 40 -s 20 -c -e -g", "40 iters in", true},
		{"ibv_xsrq_pingpong -n 20 -e -g", "success", true},
		{"ib_write_bw -F -n 100 -s 65536 -x", " 65536      100 ", true},
		{"ib_read_bw -F -n 100 -s 65536 -x", " 65536      100 ", false},
		{"ib_send_bw -F -n 100 -s 65536 -x", " 65536      100 ", false},
		{"ib_atomic_bw -F -n 100 -x", " 8          100 ", false},
		{"ib_write_lat -F -n 20 -x", " 2       20 ", false},
	} {
		if c.short || !testing.Short() {
			t.Run(strings.Fields(c.command)[0], func(t *testing.T) {
				if out := runPair(t, c.command); !strings.Contains(out, c.want) || strings.Contains(out, "invalid data") {
					t.Errorf("want %q in:\n%s", c.want, out)
				}
			})
		}
	}
}

var lastPort = 7200

// rping checks the data of Sends, Reads and Writes on a connection made with
// rdma_cm. The client runs in a namespace, if there is one.
func rping(t *testing.T, from, to netip.Addr, count int, namespace *testenv.Namespace) {
	t.Helper()
	lastPort++
	args := []string{"-a", to.String(), "-p", strconv.Itoa(lastPort), "-C", strconv.Itoa(count), "-S", "60000", "-V"}
	server := testenv.Start(t, testenv.Command{Path: "stdbuf", Args: append([]string{"-oL", "rping", "-s", "-d"}, args...)})
	server.WaitFor("rdma_listen")
	client := testenv.Command{Path: "rping", Args: append([]string{"-c", "-I", from.String()}, args...), Namespace: namespace}
	testenv.Eventually(t, "rping to connect", func() bool {
		result := testenv.Start(t, client).Wait()
		if strings.Contains(result.Stderr, "mismatch") {
			t.Fatal("the data is wrong")
		}
		return result.Status == 0
	})
}

func TestLossDuplicationAndReordering(t *testing.T) {
	a, b := cards(t)
	count := func(name string) uint64 { return a.Counter(t, name) + b.Counter(t, name) }
	duplicates, gaps := count("duplicate_request"), count("out_of_sequence")
	faults := testenv.Impair(t, testenv.Faults{LossPercent: 2, DuplicatePercent: 5, ReorderPercent: 5, Delay: 100 * time.Microsecond})
	testenv.Eventually(t, "every kind of fault", func() bool {
		rping(t, a.IPv6, b.IPv6, 10, nil)
		return faults.Dropped() > 0 && count("duplicate_request") > duplicates && count("out_of_sequence") > gaps
	})
}

// Soft-RoCE checks every header and the CRC, and shares no code with the card.
func TestTalksToSoftRoCE(t *testing.T) {
	a, _ := cards(t)
	soft := testenv.AddDevice(t)
	rping(t, a.IPv4, soft.IPv4, 2, nil)
	rping(t, soft.IPv6, a.IPv6, 2, nil)
	if soft.Counter(t, "rcvd_pkts") == 0 {
		t.Error("Soft-RoCE received nothing")
	}
}

func TestVLANAndPod(t *testing.T) {
	a, b := cards(t)
	from, to := a.AddVLAN(t, 10, 1500), b.AddVLAN(t, 10, 1500)
	pod := a.NewPod(t)
	capture := testenv.CapturePackets(t)
	rping(t, from.IPv4, to.IPv4, 1, nil)
	rping(t, pod.IPv4, b.IPv4, 1, pod)
	largest := map[netip.Addr]int{}
	for _, p := range capture.Packets() {
		largest[p.Source] = max(largest[p.Source], p.Size)
	}
	if largest[from.IPv4]/1024 != 1 || largest[pod.IPv4]/1024 != 4 {
		t.Errorf("the largest packets are %v", largest)
	}
}

// TCP checks the card's checksums, and how it cuts up large sends.
func TestTCP(t *testing.T) {
	a, _ := cards(t)
	far := testenv.NewNamespace(t)
	for _, addr := range []netip.Addr{far.IPv4, far.IPv6} {
		var listener net.Listener
		check.OK(t, far.Do(func() (err error) {
			listener, err = net.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
			return err
		}))
		defer listener.Close()
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: a.IPv6.AsSlice()}}
		if addr.Is4() {
			dialer.LocalAddr = &net.TCPAddr{IP: a.IPv4.AsSlice()}
		}
		near := check.Must(dialer.DialContext(t.Context(), "tcp", listener.Addr().String()))
		defer near.Close()
		echo := check.Must(listener.Accept())
		defer echo.Close()
		go func() { _, _ = io.Copy(echo, echo) }() // It ends when the test closes the sockets.
		sent, got := make([]byte, 1<<20), make([]byte, 1<<20)
		rand.Read(sent)
		go func() { check.Must(near.Write(sent)) }()
		check.Must(io.ReadFull(near, got))
		if !bytes.Equal(got, sent) {
			t.Errorf("the echo from %v differs", addr)
		}
	}
	if log := testenv.Run(t, testenv.Command{Path: "dmesg"}).Stdout; strings.Contains(log, "hw csum failure") {
		t.Errorf("the card gave the kernel a wrong checksum:\n%s", log)
	}
}

// watchEvents starts to print the events of a device.
func watchEvents(t *testing.T, d testenv.Device) *testenv.Process {
	watcher := testenv.Start(t, testenv.Command{Path: "stdbuf", Args: []string{"-oL", "ibv_asyncwatch", "-d", d.Name}})
	watcher.WaitFor("async event FD")
	return watcher
}

func TestPortEvents(t *testing.T) {
	a, _ := cards(t)
	watcher := watchEvents(t, a)
	plug := a.Unplug(t)
	watcher.WaitFor("IBV_EVENT_PORT_ERR")
	plug()
	watcher.WaitFor("IBV_EVENT_PORT_ACTIVE")
}

func TestBlackHole(t *testing.T) {
	a, b := cards(t)
	a.SetWireMTU(t, 1500)
	args := func(d testenv.Device) []string {
		return []string{"-d", d.Name, "-g", strconv.Itoa(d.GIDIndex(t, d.IPv4)), "-e", "-m", "4096", "-s", "4096"}
	}
	peertools.StartServer(t, "ibv_rc_pingpong", args(b)...)
	testenv.Start(t, testenv.Command{Path: "ibv_rc_pingpong", Args: append(args(a), "127.0.0.1")}).WaitFor("retry counter exceeded")
}

func TestFailureAndRemoval(t *testing.T) {
	a, b := cards(t)
	watcher := watchEvents(t, b)
	repair := b.Fail(t)
	watcher.WaitFor("IBV_EVENT_DEVICE_FATAL")
	repair()
	rping(t, a.IPv4, b.IPv4, 1, nil)
	if testing.Short() {
		return
	}
	// The kernel treats a second failure differently.
	b.Fail(t)()
	t.Run("removal", func(t *testing.T) {
		check.OK(t, <-a.Remove(t))
		if out := testenv.Run(t, testenv.Command{Path: "ibv_devices"}).Stdout; strings.Contains(out, a.Name) {
			t.Errorf("the device is still there:\n%s", out)
		}
	})
	rping(t, a.IPv6, b.IPv6, 1, nil)
}
