//go:build linux

package guest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// copyUntilTrailer copies r to w up to the trailer, and returns the exit status
// that follows it on its line. The end of a stream travels in the stream
// because only that proves that everything before it has left the guest.
func copyUntilTrailer(w io.Writer, r io.Reader, trailer []byte) (int, error) {
	var held []byte
	chunk := make([]byte, 64<<10)
	for {
		n, readErr := r.Read(chunk)
		held = append(held, chunk[:n]...)
		end := bytes.Index(held, trailer)
		if end < 0 {
			end = len(held)
			if readErr == nil {
				end -= overlap(held, trailer)
			}
		}
		if _, err := w.Write(held[:end]); err != nil {
			return 0, err
		}
		held = held[:copy(held, held[end:])]
		if rest, ok := bytes.CutPrefix(held, trailer); ok {
			if status, _, ok := bytes.Cut(rest, []byte("\n")); ok {
				return strconv.Atoi(string(status))
			}
		}
		if readErr != nil {
			return 0, errStopped
		}
	}
}

// feed copies r to a port, and then ends the port's input. Closing the port
// would make QEMU drop what the guest has not yet taken.
func feed(port *os.File, r io.Reader) {
	_, _ = io.Copy(port, r) // Input that the program leaves unread is no failure.
	if socket, err := port.SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
	}
}

var errStopped = errors.New("the guest stopped before its program ended")

// overlap returns the length of the longest end of data that starts trailer.
func overlap(data, trailer []byte) int {
	for n := min(len(data), len(trailer)); n > 0; n-- {
		if bytes.HasSuffix(data, trailer[:n]) {
			return n
		}
	}
	return 0
}

// SocketPair returns two connected stream sockets, such as the ends of a Cable.
func SocketPair() (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("socketpair: %w", err)
	}
	return os.NewFile(uintptr(fds[0]), "guest"), os.NewFile(uintptr(fds[1]), "guest"), nil
}
