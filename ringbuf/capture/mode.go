package capture

import (
	"fmt"
	"slices"
	"strings"
)

// A Mode is a way to carry the stream.
type Mode uint8

// The modes. Their numbers are part of the handshake.
const (
	ModeWrite Mode = iota // RC Write with immediate into blocks, for which the sender gets credits
	ModeSend              // an RC Send for each packet
	ModeUD                // a UD Send for each packet
	ModeRaw               // UDP over IPv4, taken as whole frames by a raw packet queue pair
	ModeUDP               // UDP through a socket, with no RDMA
)

var modeNames = []string{"write", "send", "ud", "raw", "udp"}

// ParseMode reads a mode's name: write, send, ud, raw or udp.
func ParseMode(name string) (Mode, error) {
	i := slices.Index(modeNames, strings.ToLower(name))
	if i < 0 {
		return 0, fmt.Errorf("mode %q is none of %s", name, strings.Join(modeNames, ", "))
	}
	return Mode(i), nil
}

func (m Mode) String() string {
	if int(m) < len(modeNames) {
		return modeNames[m]
	}
	return fmt.Sprintf("mode %d", uint8(m))
}

func (m Mode) isUDP() bool { return m == ModeRaw || m == ModeUDP }
