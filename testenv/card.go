//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/goverbs/goverbs/internal/sim/connectx"
	"github.com/goverbs/goverbs/internal/sim/guest"
)

const cardDriver = "/sys/bus/pci/drivers/mlx5_core"

// IsEmulatedCard reports whether d is one of the emulated ConnectX cards that
// GOVERBS_CARD asks for.
func (d Device) IsEmulatedCard() bool {
	return slices.ContainsFunc(env.Devices[:len(env.Cards)], func(card Device) bool { return card.Name == d.Name })
}

// findInterface waits for the interface with an address.
func findInterface(mac net.HardwareAddr) (found netlink.Link, err error) {
	err = poll(patience, func() error {
		links, err := netlink.LinkList()
		i := slices.IndexFunc(links, func(link netlink.Link) bool { return slices.Equal(link.Attrs().HardwareAddr, mac) })
		if i < 0 {
			return errors.Join(fmt.Errorf("no interface has the address %v", mac), err)
		}
		found = links[i]
		return nil
	})
	return found, err
}

// plugInCard joins the far end of a card's cable to its slot of the bridge, and
// returns the card's device.
func plugInCard(slot int) (Device, error) {
	d := slotDevice(slot)
	d.Name = fmt.Sprint("mlx5_", slot)
	wire, err := netns.GetFromName(wireNamespace())
	if err != nil {
		return d, err
	}
	defer wire.Close()
	port, err := findInterface(guest.CableMAC(slot))
	if err != nil {
		return d, err
	}
	err = errors.Join(netlink.LinkSetName(port, wirePort(slot)), netlink.LinkSetMTU(port, wireMTU), netlink.LinkSetNsFd(port, int(wire)))
	if err := errors.Join(err, joinBridge(wirePort(slot))); err != nil {
		return d, err
	}
	if err := d.startCard(); err != nil {
		return d, err
	}
	function, err := filepath.EvalSymlinks(filepath.Join(sysfsDevices, d.Name, "device"))
	env.Cards = append(env.Cards, function)
	return d, err
}

// startCard sets up the interface that the driver has just made.
func (d Device) startCard() error {
	link, err := findInterface(guest.CardMAC(d.slot()))
	if err != nil {
		return err
	}
	if err := errors.Join(netlink.LinkSetName(link, d.Netdev), netlink.LinkSetMTU(link, wireMTU)); err != nil {
		return err
	}
	if err := d.bringUp(); err != nil {
		return err
	}
	return d.awaitUsable()
}

// bindCard binds the driver to d's card, or unbinds it.
func (d Device) bindCard(file string) error {
	return os.WriteFile(filepath.Join(cardDriver, file), []byte(filepath.Base(env.Cards[d.slot()])), 0)
}

// switchesMu makes each change of a card's switches one step.
var switchesMu sync.Mutex

// setSwitches changes the switches of d, if it is an emulated card.
func (d Device) setSwitches(change func(*connectx.Switches)) error {
	if !d.IsEmulatedCard() {
		return nil
	}
	switchesMu.Lock()
	defer switchesMu.Unlock()
	config, err := os.OpenFile(filepath.Join(env.Cards[d.slot()], "config"), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer config.Close()
	var bytes [16]byte
	if _, err := config.ReadAt(bytes[:], connectx.SwitchesOffset); err != nil {
		return err
	}
	switches := connectx.ParseSwitches(bytes)
	change(&switches)
	_, err = config.WriteAt(switches.Bytes(), connectx.SwitchesOffset)
	return err
}

// wireUsers counts the Impairments and Captures in force.
var wireUsers struct {
	sync.Mutex
	count int
}

// useWire stops the emulated cards from passing frames straight to each other,
// until release is called or the test ends.
func useWire(t testing.TB) (release func()) {
	t.Helper()
	count := func(change int) (err error) {
		wireUsers.Lock()
		defer wireUsers.Unlock()
		wireUsers.count += change
		for _, d := range env.Devices {
			err = errors.Join(err, d.setSwitches(func(s *connectx.Switches) { s.UseCable = wireUsers.count > 0 }))
		}
		return err
	}
	release = sync.OnceFunc(func() {
		if err := count(-1); err != nil {
			t.Error("testenv:", err)
		}
	})
	t.Cleanup(release)
	must(t, count(1))
	return release
}

// Fail gives an emulated card a fatal error, and skips the test on any other
// device. The card stops at once. Within a few seconds the kernel notices, reports
// the error to the device's users, and removes the device.
//
// The function that it returns waits for that, repairs the card, and waits until
// the device is back with its name and addresses, as the end of the test does.
// That one may run on any goroutine.
func (d Device) Fail(t testing.TB) (repair func()) {
	t.Helper()
	if !d.IsEmulatedCard() {
		t.Skip("testenv: only an emulated card can be told to fail: set " + cardVar + "=mlx5")
	}
	must(t, d.setSwitches(func(s *connectx.Switches) { s.Failed = true }))
	repair = sync.OnceFunc(func() {
		if err := d.repairCard(); err != nil {
			t.Error("testenv:", err)
		}
	})
	t.Cleanup(repair)
	return repair
}

// repairCard binds the driver anew, because the kernel's own recovery gives up
// after a minute, and on a second failure soon after the first.
func (d Device) repairCard() error {
	err := poll(patience, func() error {
		if _, err := d.read("state"); err == nil {
			return fmt.Errorf("the kernel doesn't remove %s, whose card has failed", d.Name)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := errors.Join(d.setSwitches(func(s *connectx.Switches) { s.Failed = false }), d.bindCard("unbind")); err != nil {
		return err
	}
	return d.restore()
}

// cardCounters gives mlx5's names for the counters that rxe has too.
var cardCounters = map[string]string{
	"rcvd_rnr_err":        "rnr_nak_retry_err",
	"send_rnr_err":        "out_of_buffer",
	"rcvd_seq_err":        "packet_seq_err",
	"out_of_seq_request":  "out_of_sequence",
	"completer_retry_err": "local_ack_timeout_err",
}
