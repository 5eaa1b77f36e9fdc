//go:build linux

package guest

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"strconv"
)

// A route is a way in which QEMU lets another process be a PCI device.
type route int

const (
	viaProxy route = iota
	viaVFIO
)

// The names of the routes' devices in QEMU.
const (
	proxyDevice = "x-pci-proxy-dev"
	vfioDevice  = "vfio-user-pci"
)

// From this version of QEMU on, the proxy crashes without KVM.
const brokenProxyVersion = 10

func findRoute(ctx context.Context) (route, error) {
	var devices []byte
	for _, name := range []string{vfioDevice, proxyDevice} {
		help, _ := output(ctx, "", platform.qemu, "-device", name+",help") // It has none for an unknown device.
		devices = append(devices, help...)
	}
	version, err := output(ctx, "", platform.qemu, "-version")
	if err != nil {
		return 0, err
	}
	return chooseRoute(devices, version, canUseKVM())
}

func chooseRoute(devices, version []byte, kvm bool) (route, error) {
	major, _ := strconv.Atoi(string(regexp.MustCompile(`\d+`).Find(version)))
	switch {
	case bytes.Contains(devices, []byte(vfioDevice)):
		return viaVFIO, nil
	case bytes.Contains(devices, []byte(proxyDevice)) && (kvm || major < brokenProxyVersion):
		return viaProxy, nil
	}
	version, _, _ = bytes.Cut(version, []byte("\n"))
	return 0, fmt.Errorf("%s can't have an emulated card: that takes QEMU 10.1 or later, or on amd64 one from 7.2 to 9", version)
}

// checkCard finds out before a boot whether the guest can have its cards.
func (cfg *Config) checkCard(ctx context.Context, k *kernel) (err error) {
	switch {
	case cfg.Card == "":
		return nil
	case cfg.Card != CardMLX5 && cfg.Card != CardMLX5NoCombining:
		return fmt.Errorf("card %q is neither %s nor %s", cfg.Card, CardMLX5, CardMLX5NoCombining)
	case len(k.Modules[cardModule]) == 0:
		return fmt.Errorf("kernel %s lacks the module %s; set GOVERBS_KERNEL to one that has it", k.Release, cardModule)
	}
	cfg.route, err = findRoute(ctx)
	return err
}
