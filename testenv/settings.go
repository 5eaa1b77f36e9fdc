//go:build linux

package testenv

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/goverbs/goverbs/internal/sim/guest"
)

// The user's settings, which the package's documentation describes.
const (
	kernelVar  = "GOVERBS_KERNEL"
	cardVar    = "GOVERBS_CARD"
	deviceVar  = "GOVERBS_DEVICE"
	timeoutVar = "GOVERBS_GUEST_TIMEOUT"
	cpusVar    = "GOVERBS_GUEST_CPUS"
	memoryVar  = "GOVERBS_GUEST_MIB"
	consoleVar = "GOVERBS_GUEST_CONSOLE"
)

// What one of our processes tells the next.
const (
	guestVar = "GOVERBS_TESTENV_GUEST" // the topology to build in a new guest
	stateVar = "GOVERBS_TESTENV_STATE" // the environment that a child inherits
	roleVar  = "GOVERBS_TESTENV_ROLE"  // the role to run in place of the tests
)

func readSettings(cfg *guest.Config, limit *time.Duration) error {
	cfg.Kernel = cmp.Or(cfg.Kernel, os.Getenv(kernelVar))
	if os.Getenv(consoleVar) != "" {
		cfg.Console = os.Stderr
	}
	for name, value := range map[string]*int{cpusVar: &cfg.CPUs, memoryVar: &cfg.MemoryMiB} {
		if text := os.Getenv(name); text != "" {
			n, err := strconv.Atoi(text)
			if err != nil || n <= 0 {
				return fmt.Errorf("%s=%q is not a positive number", name, text)
			}
			*value = n
		}
	}
	if text := os.Getenv(timeoutVar); text != "" {
		d, err := time.ParseDuration(text)
		if err != nil || d < 0 {
			return fmt.Errorf("%s=%q is not a duration such as 90s", timeoutVar, text)
		}
		*limit = d
	}
	return nil
}
