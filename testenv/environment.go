//go:build linux

package testenv

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sim/guest"
)

// env is what this process knows of its environment. Children inherit it.
var env struct {
	Devices [2]Device
	Wired   bool     // the devices are ours, on a wire
	Guest   bool     // the kernel is a guest's
	Prefix  string   // of every name that we make
	Cards   []string // the folders in sysfs of the devices' cards, if those are emulated
	Setting string   // the value of deviceVar that led to all this
}

// The values of guestVar, besides the index of one of two cabled guests.
const (
	wiredGuest = "wired"
	cardGuest  = "card"
	bareGuest  = "bare"
)

func publish() error {
	env.Setting = os.Getenv(deviceVar)
	state, err := json.Marshal(env)
	if err != nil {
		return err
	}
	return os.Setenv(stateVar, string(state))
}

func inherit() error { return json.Unmarshal([]byte(os.Getenv(stateVar)), &env) }

// inherits reports whether this process was started inside an environment, and
// asks for no other.
func inherits() bool {
	var parent struct{ Setting string }
	return json.Unmarshal([]byte(os.Getenv(stateVar)), &parent) == nil && parent.Setting == os.Getenv(deviceVar)
}

func setUpGuest(kind string) error {
	env.Guest = true
	// This is the default from Linux 5.16 on. Older kernels start with 64 KiB.
	memlock := unix.Rlimit{Cur: 8 << 20, Max: 8 << 20}
	err := errors.Join(keepTimestampsOn(), unix.Setrlimit(unix.RLIMIT_MEMLOCK, &memlock), linkUp("lo"))
	if err != nil {
		return err
	}
	switch kind {
	case wiredGuest:
		err = errors.Join(demoteLocalRule(), buildWire(plugInRxe), localHost.connect())
	case cardGuest:
		err = errors.Join(demoteLocalRule(), buildWire(plugInCard), localHost.connect())
	case bareGuest:
	default:
		err = setUpCabled(kind)
	}
	if err != nil {
		return err
	}
	return publish()
}

// keepTimestampsOn opens a socket that asks for timestamps, and never closes it.
// Linux rewrites its receive path for the first such socket and after the last.
// If packets flow meanwhile, QEMU 7.2 may keep the half-written code, and the
// guest dies with "Oops: int3".
func keepTimestampsOn() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	return os.NewSyscallError("setsockopt SO_TIMESTAMPNS", unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1))
}

// setUpCabled puts a device on the network card of one of two joined guests.
func setUpCabled(index string) error {
	slot, err := strconv.Atoi(index)
	if err != nil {
		return err
	}
	for i, slot := range []int{slot, 1 - slot} {
		env.Devices[i] = slotDevice(slot)
		env.Devices[i].Name, env.Devices[i].Netdev = "rxe0", "eth0"
	}
	d := env.Devices[0]
	if err := setMTU(d.Netdev, wireMTU); err != nil {
		return err
	}
	if err := d.configure(); err != nil {
		return err
	}
	return d.addRxe()
}

// setUpHost builds the topology in this machine's own kernel. The lock keeps
// other runs out until this process ends; each run first removes what a killed
// one may have left.
func setUpHost() (tearDown func() error, err error) {
	if os.Geteuid() != 0 {
		return nil, fmt.Errorf("%s=rxe needs root, to make devices", deviceVar)
	}
	lock, err := guest.Lock("/run/goverbs-testenv.lock")
	if err != nil {
		return nil, err
	}
	env.Prefix = hostPrefix
	tearDown = func() error { return errors.Join(sweep(), lock.Close()) }
	if err = sweep(); err == nil {
		err = errors.Join(buildWire(plugInRxe), publish())
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make rxe devices on this host (is rdma_rxe loaded?): %w", err), tearDown())
	}
	return tearDown, nil
}

// sweep removes everything on this host whose name has our prefix.
func sweep() error {
	var errs []error
	devices, _ := os.ReadDir(sysfsDevices)
	for _, d := range devices {
		if strings.HasPrefix(d.Name(), hostPrefix) {
			errs = append(errs, netlink.RdmaLinkDel(d.Name()))
		}
	}
	links, err := netlink.LinkList()
	errs = append(errs, err)
	for _, link := range links {
		if strings.HasPrefix(link.Attrs().Name, hostPrefix) {
			errs = append(errs, netlink.LinkDel(link))
		}
	}
	namespaces, _ := os.ReadDir("/run/netns")
	for _, ns := range namespaces {
		if strings.HasPrefix(ns.Name(), hostPrefix) {
			errs = append(errs, netns.DeleteNamed(ns.Name()))
		}
	}
	return errors.Join(errs...)
}
