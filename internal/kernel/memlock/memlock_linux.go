// Package memlock tells how much memory this process may register.
package memlock

import (
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlimited is the Limit of a process that has none.
const Unlimited = math.MaxInt

// Limit returns how many bytes the process may lock.
func Limit() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || exempt() {
		return Unlimited
	}
	return int(min(limit.Cur, Unlimited))
}

// Used returns how many bytes count against the limit: the kernel's VmPin. It
// is 0 where /proc can't be read.
func Used() int {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	number, _, _ := strings.Cut(rest, "kB")
	kibibytes, _ := strconv.Atoi(strings.TrimSpace(number))
	return kibibytes << 10
}

// exempt reports whether the process has CAP_IPC_LOCK where it counts: root of
// a user namespace, as in a rootless container, has it in vain.
func exempt() bool {
	var caps [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if unix.Capget(&header, &caps[0]) != nil || caps[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(users)), " ") == "0 0 4294967295"
}
