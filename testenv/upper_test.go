//go:build linux

package testenv

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestVLANCarriesRDMA(t *testing.T) {
	a, b := Devices()
	from, to := a.AddVLAN(t, 10, 1500), b.AddVLAN(t, 10, 1500)
	capture := CapturePackets(t)
	for _, addrs := range [][2]netip.Addr{{from.IPv4, to.IPv4}, {from.IPv6, to.IPv6}} {
		rping(t, addrs[0], addrs[1], 1)
		crossed := func(p Packet) bool { return p.RC() && p.Source == addrs[0] && p.Destination == addrs[1] }
		if packets := capture.Packets(); !slices.ContainsFunc(packets, crossed) {
			t.Errorf("no RC packet went from %v to %v: %+v", addrs[0], addrs[1], packets)
		}
	}
}

func TestPodHasItsOwnAddressAndGID(t *testing.T) {
	a, _ := Devices()
	var pod *Namespace
	t.Run("pod", func(t *testing.T) {
		pod = a.NewPod(t)
		addrs := Run(t, Command{Path: "ip", Args: []string{"-brief", "address"}, Namespace: pod}).Stdout
		if !strings.Contains(addrs, pod.IPv4.String()+"/") || strings.Contains(addrs, a.IPv4.String()+"/") {
			t.Errorf("the pod has:\n%s", addrs)
		}
		if a.GIDIndex(t, pod.IPv4) == a.GIDIndex(t, a.IPv4) {
			t.Error("the pod has the host's GID")
		}
	})
	if _, err := a.gidIndex(pod.IPv4); err == nil {
		t.Error("the pod's GID outlasts its test")
	}
}

func FuzzParsePacket(f *testing.F) {
	v4 := []byte{0x45, 104, 9: 17, 12: 192, 0, 2, 1, 22: 0x12, 0xb7, 28: 4, 35: 9, 39: 0}
	v6 := []byte{0x66, 0x80, 6: 17, 23: 1, 42: 0x12, 0xb7, 48: 4, 55: 9, 59: 0}
	for source, ip := range map[string][]byte{"192.0.2.1": v4, "::1": v6} {
		p, ok := parsePacket(ip)
		if !ok || p.TOS != 104 || p.Source.String() != source || p.Opcode != 4 || p.DestQP != 9 {
			f.Errorf("from %s: %+v, %v", source, p, ok)
		}
		f.Add(ip)
	}
	f.Fuzz(func(t *testing.T, ip []byte) {
		if p, ok := parsePacket(ip); ok && p.Source.Is4() != p.Destination.Is4() {
			t.Errorf("from %x came %+v", ip, p)
		}
	})
}
