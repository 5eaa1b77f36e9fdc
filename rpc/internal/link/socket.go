package link

// What the links that begin on a socket share.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// LongAgo is a deadline that interrupts a socket's waits.
var LongAgo = time.Unix(1, 0)

// Handshake runs one step of a handshake on socket, under ctx and a timeout.
func Handshake(ctx context.Context, socket net.Conn, timeout time.Duration, step func() error) error {
	_ = socket.SetDeadline(time.Now().Add(timeout))
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(LongAgo) })
	err := step()
	stopped := stop()
	switch {
	case !stopped:
		return fmt.Errorf("the handshake: %w", ctx.Err())
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("no handshake within %v (poll_cm_event_timeout_us): %w", timeout, err)
	case err != nil:
		return SocketError(err)
	}
	return socket.SetDeadline(time.Time{})
}

// ReadHello reads a hello or a refusal, and nothing that follows it.
func ReadHello(r io.Reader) (wire.Hello, error) {
	b := make([]byte, wire.PreambleSize)
	if _, err := io.ReadFull(r, b); err != nil {
		return wire.Hello{}, err
	}
	b = append(b, make([]byte, wire.GreetingSize(b)-len(b))...)
	if _, err := io.ReadFull(r, b[wire.PreambleSize:]); err != nil {
		return wire.Hello{}, err
	}
	return wire.ParseHello(b)
}

// Refuse tells a client why it is refused, and closes its socket.
func Refuse(socket net.Conn, reason string) {
	_ = socket.SetDeadline(time.Time{})
	_, _ = socket.Write(wire.Refusal(reason)) // a few bytes to an empty socket can't block
	socket.Close()
}

// SocketError turns the ways in which a socket ends into ErrPeerClosed.
func SocketError(err error) error {
	for _, end := range []error{io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, end) {
			return ErrPeerClosed
		}
	}
	return err
}

// NoPools is part of an [Owner] that has no registered memory.
type NoPools struct{}

// PoolBytes returns zeros.
func (NoPools) PoolBytes() (metadata, data int) { return 0, 0 }
