package ucma

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

func TestSockaddr(t *testing.T) {
	for given, want := range map[string]string{
		"192.0.2.1:7174":        "192.0.2.1:7174",
		"[::ffff:192.0.2.1]:80": "192.0.2.1:80",
		"[2001:db8::1]:65535":   "[2001:db8::1]:65535",
		"[fe80::1%1]:1":         "[fe80::1%1]:1",
		"[fe80::1%25lo]:1":      "[fe80::1%1]:1",
		"[fe80::1%lo]:1":        "[fe80::1%1]:1",
	} {
		var raw abi.SockaddrStorage
		if _, err := putSockaddr(&raw, netip.MustParseAddrPort(given)); err != nil || Sockaddr(&raw).String() != want {
			t.Errorf("%s came back as %s, %v; want %s", given, Sockaddr(&raw), err, want)
		}
	}
	_, err := putSockaddr(new(abi.SockaddrStorage), netip.MustParseAddrPort("[fe80::1%absent]:1"))
	if err == nil || !strings.Contains(err.Error(), `"absent"`) {
		t.Errorf("an unknown zone gave %v", err)
	}
}

func TestTimeoutsRoundUp(t *testing.T) {
	for given, want := range map[time.Duration]uint32{0: 1, 1: 1, time.Millisecond: 1, 1001 * time.Microsecond: 2, 1 << 62: 1<<31 - 1} {
		if got := milliseconds(given); got != want {
			t.Errorf("%v is %d ms, want %d", given, got, want)
		}
	}
}
