package uverbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
)

var (
	// ErrNoRDMA means that the kernel has no RDMA subsystem, or hasn't loaded it.
	ErrNoRDMA = nldev.ErrNoRDMA
	// ErrNoDevice means that no device, port or GID fits what was asked for.
	ErrNoDevice = errors.New("no usable RDMA device")
	// ErrDeviceRemoved is what every object of a Context returns once its
	// device is gone or has had a fatal error. Its memory stays mapped until it
	// is closed. A device that comes back has to be opened again.
	ErrDeviceRemoved = errors.New("the RDMA device was removed")
	// ErrState is matched when a queue pair's state forbids a post.
	ErrState = errors.New("wrong queue pair state")
)

var (
	// The kernel reports a card's removal and its failure by the same event.
	errDeviceFatal   = fmt.Errorf("%w, or had a fatal error: see the kernel log", ErrDeviceRemoved)
	errUnknownMethod = fmt.Errorf("%w by this kernel or driver", errors.ErrUnsupported)
)

// failure words the error of an operation on the device, or returns nil.
func (c *Context) failure(operation string, err error) error {
	if err == nil {
		return nil
	}
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.ENOTTY): // an unknown method, and no ioctls at all
		err = fmt.Errorf("%w (%w)", errUnknownMethod, err)
	case errors.Is(err, ErrDeviceRemoved):
	case errors.Is(err, unix.ENOLINK), mayMeanGone(err) && c.isGone(): // ENOLINK is a failed card's answer to any command
		err = fmt.Errorf("%w (%w)", errDeviceFatal, err)
	}
	return fmt.Errorf("uverbs: %s on %s: %w", operation, c.device.Name, err)
}

// mayMeanGone reports whether err is one of the kernel's answers for a removed
// card. A command that the removal overtakes finds no object, and gives EINVAL.
func mayMeanGone(err error) bool {
	_, ours := errors.AsType[invalid](err)
	return errors.Is(err, unix.EIO) || errors.Is(err, unix.EINVAL) && !ours
}

// isGone asks the kernel, since a command may fail before the removal's event comes.
func (c *Context) isGone() bool {
	if c.kernel == nil {
		return false
	}
	err := use(func() error {
		_, err := c.kernel.QueryPort(1)
		return err
	}, &c.life)
	return errors.Is(err, unix.EIO) || errors.Is(err, ErrDeviceRemoved)
}

// invalid is an argument that was refused before the kernel saw it. It matches
// EINVAL, as the kernel's refusal would.
type invalid string

func invalidf(format string, args ...any) error { return invalid(fmt.Sprintf(format, args...)) }

func (e invalid) Error() string { return string(e) }
func (invalid) Unwrap() error   { return unix.EINVAL }

// inRange checks a setting against a limit.
func inRange(name string, value, least, most int) error {
	if value < least || value > most {
		return invalidf("%s is %d, outside %d to %d", name, value, least, most)
	}
	return nil
}
