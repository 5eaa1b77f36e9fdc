package doctor

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/internal/sim/guest"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var usual = Config{Timeout: time.Minute, SharedMemory: 20 << 20, RingBlock: 1 << 20, RingBlocks: 8}

func has(r Report, id string) bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.ID == id })
}

// want asserts a finding whose Seen and Fix hold the given texts, and that no
// other kind of finding is a failure.
func want(t *testing.T, r Report, level Level, id, seen, fix string) {
	t.Helper()
	found := false
	for _, f := range r.Findings {
		if f.Level != OK && (f.Why == "" || f.Fix == "") || f.Level == Failure && f.ID != id {
			t.Errorf("incomplete or unexpected: %+v", f)
		}
		found = found || f.ID == id && f.Level == level && strings.Contains(f.Seen, seen) && strings.Contains(f.Fix, fix)
	}
	if !found || r.OK != (level != Failure) {
		t.Errorf("want the %s %s with %q and %q; got %+v", level, id, seen, fix, r)
	}
}

func printReport(cfg Config) error {
	return json.NewEncoder(os.Stdout).Encode(Run(context.Background(), cfg))
}

func reports(t *testing.T, r testenv.Result) (all []Report) {
	t.Helper()
	if r.Status != 0 {
		t.Fatalf("%+v", r)
	}
	for line := range strings.Lines(r.Stdout) {
		var report Report
		check.OK(t, json.Unmarshal([]byte(line), &report))
		all = append(all, report)
	}
	return all
}

// childRole reports, and then on standard error how dialling its argument went.
var childRole = testenv.NewRole("doctor", func(args []string) error {
	for _, url := range args {
		_, err := rpc.Dial(context.Background(), url, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}})
		fmt.Fprint(os.Stderr, err)
	}
	return printReport(usual)
})

func TestHealthyHost(t *testing.T) {
	testenv.CheckLeaks(t)
	r := Run(t.Context(), usual)
	a, _ := testenv.Devices()
	want(t, r, OK, "port", a.IPv4.String(), "")
}

// bareRole runs in a root folder whose /lib/modules lists first this kernel's
// modules, and then none of RDMA.
var bareRole = testenv.NewRole("bare", func([]string) error {
	release, err1 := os.ReadFile("/proc/sys/kernel/osrelease")
	modules, err2 := os.ReadFile(filepath.Join(guest.StateDir, "modules.dep"))
	dir := "/lib/modules/" + strings.TrimSpace(string(release))
	others := regexp.MustCompile(`(?m)^.*/infiniband/.*\n`).ReplaceAll(modules, nil)
	return errors.Join(err1, err2,
		os.Mkdir(guest.TempDir+"/proc", 0o755), unix.Mount("proc", guest.TempDir+"/proc", "proc", 0, ""),
		unix.Chroot(guest.TempDir), os.MkdirAll(dir, 0o755),
		os.WriteFile(dir+"/modules.dep", modules, 0o644), printReport(usual),
		os.WriteFile(dir+"/modules.dep", others, 0o644), printReport(usual))
})

func TestKernelWithoutRDMA(t *testing.T) {
	if testing.Short() {
		t.Skip("it boots a guest")
	}
	r := reports(t, testenv.RunGuests(t, testenv.Guest{NoRDMA: true, Role: bareRole})[0])
	want(t, r[0], Failure, "modules-not-loaded", "ib_core", "modprobe")
	want(t, r[1], Failure, "no-rdma-kernel", "lists none", "linux-image")
}

// unloadRole needs a guest of its own, since nothing loads the module again.
var unloadRole = testenv.NewRole("unload", func([]string) error {
	return errors.Join(unix.DeleteModule("rdma_ucm", 0), printReport(usual))
})

func TestConnectionManagerNotLoaded(t *testing.T) {
	if testing.Short() {
		t.Skip("it boots a guest")
	}
	r := reports(t, testenv.RunGuests(t, testenv.Guest{Role: unloadRole})[0])
	want(t, r[0], Failure, "modules-not-loaded", "rdma_ucm", "modprobe")
}

func TestNoDevice(t *testing.T) {
	named := usual
	named.RPC.RDMA.Device = "absent"
	want(t, Run(t.Context(), named), Failure, "no-device", `"absent"`, "rpctool devices")
	a, b := testenv.Devices()
	check.OK(t, errors.Join(<-a.Remove(t), <-b.Remove(t)))
	want(t, Run(t.Context(), usual), Failure, "no-device", "lists no", "rxe add")
}

// cover mounts a tmpfs over a folder until the test ends.
func cover(t *testing.T, dir, options string) {
	t.Helper()
	if _, err := os.Stat(guest.StateDir); err != nil {
		t.Skip("only a guest's mounts and limits are ours to change")
	}
	check.OK(t, unix.Mount("none", dir, "tmpfs", 0, options))
	t.Cleanup(func() { check.OK(t, unix.Unmount(dir, 0)) })
}

func TestNodesMissingOrDenied(t *testing.T) {
	paths, _ := filepath.Glob("/dev/infiniband/*")
	nodes := make([]unix.Stat_t, len(paths))
	for i, path := range paths {
		check.OK(t, unix.Stat(path, &nodes[i]))
	}
	cover(t, "/dev/infiniband", "")
	r := Run(t.Context(), usual)
	want(t, r, Failure, "node-missing", "/dev/infiniband/uverbs", "--device /dev/infiniband")
	want(t, r, Failure, "node-missing", "/dev/infiniband/rdma_cm", "--device /dev/infiniband")

	for i, path := range paths {
		check.OK(t, unix.Mknod(path, unix.S_IFCHR|0o600, int(nodes[i].Rdev)))
	}
	r = reports(t, testenv.Run(t, testenv.Command{Role: childRole, NonRoot: true}))[0]
	want(t, r, Failure, "node-denied", "user 65534", "chmod a+rw /dev/infiniband/uverbs")
	want(t, r, Failure, "node-denied", "user 65534", "chmod a+rw /dev/infiniband/rdma_cm")
}

// The replies of Linux 6.1 about rxe0 and the connection manager.
const (
	recordedDevice = "080001000000000009000200727865300000000008000300010000000c000400763c2201000000000c000600010000fe" +
		"ff0000000c000700010000feff00000005000e0001000000050054000000000009004300726f636500000000"
	recordedUverbs = "080049000e0000000c004800c0e70000000000000c00470002000000000000000c0046007576657262733000"
	recordedCM     = "0c0048007c0a0000000000000c00470004000000000000000c00460072646d615f636d00"
)

func TestUnsupportedDriver(t *testing.T) {
	const rxeDriverAttr, efaDriverAttr = "080049000e000000", "0800490011000000"
	defer func(was func() (*netlink.Conn, error)) { nldev.Socket = was }(nldev.Socket)
	nldev.Socket = func() (*netlink.Conn, error) {
		return nltest.Dial(func(requests []netlink.Message) ([]netlink.Message, error) {
			reply := strings.Replace(recordedUverbs, rxeDriverAttr, efaDriverAttr, 1)
			if requests[0].Header.Type == abi.NLNLDev<<10|abi.NLDevCmdGet {
				reply = recordedDevice
			} else if bytes.Contains(requests[0].Data, []byte("rdma_cm")) {
				reply = recordedCM
			}
			data, err := hex.DecodeString(reply)
			return []netlink.Message{{Header: requests[0].Header, Data: data}}, err
		}), nil
	}
	want(t, Run(t.Context(), usual), Failure, "driver-unsupported", "rxe0 has the driver efa", "rxe add")
}

func TestPortDown(t *testing.T) {
	a, b := testenv.Devices()
	a.Unplug(t)
	want(t, Run(t.Context(), usual), Warning, "port-down", a.Name, "ip link set "+a.Netdev+" up")
	b.Unplug(t)
	withPeer := usual
	withPeer.Peer = "rdma://192.0.2.2:7471"
	r := Run(t.Context(), withPeer)
	want(t, r, Failure, "port-down", b.Name, "ip link set "+b.Netdev+" up")
	if !has(r, "peer-unchecked") {
		t.Errorf("the report is silent on the peer: %+v", r)
	}
}

func TestNoUsableGID(t *testing.T) {
	a, _ := testenv.Devices()
	a.RemoveAddr(t, a.IPv4)
	a.RemoveAddr(t, a.IPv6)
	only := usual
	only.RPC.RDMA.Device = a.Name
	want(t, Run(t.Context(), only), Failure, "no-gid", a.Name, "dev "+a.Netdev)
}

func TestSettingsNameAnAbsentGID(t *testing.T) {
	a, _ := testenv.Devices()
	named := usual
	named.RPC.RDMA = rpc.RDMAConfig{Device: a.Name, Port: 1, GIDIndex: new(a.GIDIndex(t, a.IPv4))}
	want(t, Run(t.Context(), named), OK, "port", a.Name, "")
	for _, wrong := range []rpc.RDMAConfig{{GIDIndex: new(200)}, {Device: a.Name, Port: 9}} {
		named.RPC.RDMA = wrong
		want(t, Run(t.Context(), named), Failure, "no-gid", "the settings name", "rpctool devices")
	}
}

func TestMemlockAgreesWithRPC(t *testing.T) {
	url := serve(t, nil)
	const least = 20 << 10
	r := testenv.Run(t, testenv.Command{Role: childRole, Args: []string{url}, NonRoot: true, Memlock: least - 4096})
	want(t, reports(t, r)[0], Failure, "memlock-low", "is 16 KiB, and one RPC connection needs 20 KiB", "memlock=unlimited")
	if !strings.Contains(r.Stderr, "lock") {
		t.Errorf("below the least limit, dialling gave %s", r.Stderr)
	}
	r = testenv.Run(t, testenv.Command{Role: childRole, Args: []string{url}, NonRoot: true, Memlock: least})
	want(t, reports(t, r)[0], Warning, "memlock-low", "272 MiB", "memlock=unlimited")
	if r.Stderr != "<nil>" {
		t.Errorf("at the least limit, dialling gave %s", r.Stderr)
	}
}

func TestSharedMemoryLimits(t *testing.T) {
	cover(t, "/dev/shm", "size=1m")
	for name, value := range map[string]string{"shmmax": "65536", "shmall": "100", "shmmni": "8", "sem": "250 32000 32 2"} {
		path := "/proc/sys/kernel/" + name
		was, err := os.ReadFile(path)
		check.OK(t, errors.Join(err, os.WriteFile(path, []byte(value), 0)))
		t.Cleanup(func() { check.OK(t, os.WriteFile(path, was, 0)) })
	}
	r := Run(t.Context(), usual)
	want(t, r, Warning, "shm-small", "1 MiB free", "remount,size=22m")
	want(t, r, Warning, "sysv-small", "is 65536", "kernel.shmmax='1048576'")
	want(t, r, Warning, "sysv-small", "is 100", "kernel.shmall='2064'")
	want(t, r, Warning, "sysv-small", "is 8", "kernel.shmmni='18'")
	want(t, r, Warning, "sysv-small", "kernel.sem", "kernel.sem='250 32000 32 4'")
}
