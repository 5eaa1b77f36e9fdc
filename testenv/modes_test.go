//go:build linux

package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// self describes this test binary, started afresh on the guest as its host.
func self(env []string, args ...string) Command {
	return Command{Path: "/proc/self/exe", Args: args, Env: append(env, stateVar+"=")}
}

func TestOnHostDevice(t *testing.T) {
	a, b := Devices()
	switch os.Getenv("INNER") {
	case "":
		t.Skip("other tests run this in a process of its own")
	case "hang":
		fmt.Println("ready")
		select {}
	}
	if os.Getenv(deviceVar) == "" {
		t.Error("tests can't see that the user asked for the host's devices")
	}
	rping(t, a.IPv4, b.IPv4, 1)
	fmt.Println("used", a.Name, a.Netdev, a.IPv4, a.IPv6, b.Name)
	Impair(t, Faults{LossPercent: 1})
}

func needGuest(t *testing.T) {
	t.Helper()
	if testing.Short() || !env.Guest || env.Cards != nil {
		t.Skip("this test takes long, and takes a guest with Soft-RoCE for its host")
	}
}

func TestNamedDevicesGetNoFaults(t *testing.T) {
	needGuest(t)
	out := Run(t, self([]string{deviceVar + "=rxe1,rxe0", "INNER=1"}, "-test.run=OnHostDevice", "-test.v")).Stdout
	if !strings.Contains(out, "used rxe1 h1 192.0.2.2 2001:db8::2 rxe0") || !strings.Contains(out, "--- SKIP") {
		t.Error("the devices were not adopted, or the fault was not skipped")
	}
	if r := Start(t, self([]string{deviceVar + "=absent"})).Wait(); r.Status != 1 || !strings.Contains(r.Stderr, "no RDMA device of this host") {
		t.Errorf("with an absent device: %+v", r)
	}
}

func TestHostDevicesAreSweptUp(t *testing.T) {
	needGuest(t)
	// The guest's own devices have the addresses that the run will want.
	a, b := Devices()
	for _, d := range []Device{a, b} {
		d.RemoveAddr(t, d.IPv4)
		d.RemoveAddr(t, d.IPv6)
	}
	leftovers := func() (names []string) {
		for _, dir := range []string{sysfsDevices, "/sys/class/net", "/run/netns"} {
			found, _ := filepath.Glob(dir + "/" + hostPrefix + "*")
			names = append(names, found...)
		}
		return names
	}
	killed := Start(t, self([]string{deviceVar + "=rxe", "INNER=hang"}, "-test.run=OnHostDevice", "-test.timeout=5m"))
	killed.WaitFor("ready")
	next := Start(t, self([]string{deviceVar + "=rxe", "INNER=1"}, "-test.run=OnHostDevice", "-test.v"))
	Eventually(t, "the second run to wait for the lock", func() bool {
		locks, _ := os.ReadFile("/proc/locks")
		return strings.Contains(string(locks), "-> FLOCK")
	})
	if names := leftovers(); len(names) != 5 {
		t.Errorf("the first run has made %q", names)
	}
	killed.Signal(syscall.SIGKILL)
	if r := next.Wait(); r.Status != 0 || !strings.Contains(r.Stdout, "used goverbs-rxe0") || strings.Contains(r.Stdout, "SKIP") {
		t.Error("the run after a killed one failed")
	}
	if names := leftovers(); names != nil {
		t.Errorf("left over: %q", names)
	}
}

var rpingRole = NewRole("rping", func(args []string) error {
	own, other := Devices()
	script := "rping -s -C 3 -a " + own.IPv4.String()
	if args[0] == "client" {
		script = "until rping -c -C 3 -V -v -a " + other.IPv4.String() + "; do sleep 0.2; done"
	}
	fmt.Println("kernel", Kernel())
	cmd := exec.Command("timeout", "120", "sh", "-c", script)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
})

func TestTwoGuests(t *testing.T) {
	needGuest(t)
	if Kernel() != "6.1" {
		t.Skip("this test boots both kernels itself, so the run on 6.1 is enough")
	}
	r := RunGuests(t, Guest{Kernel: "6.1", Role: rpingRole, Args: []string{"server"}}, Guest{Kernel: "6.12", Role: rpingRole, Args: []string{"client"}})
	if r[0].Status != 0 || r[1].Status != 0 || !strings.HasPrefix(r[0].Stdout, "kernel 6.1\n") ||
		!strings.HasPrefix(r[1].Stdout, "kernel 6.12\n") || !strings.Contains(r[1].Stdout, "rdma-ping-2") {
		t.Errorf("got %+v", r)
	}
}
