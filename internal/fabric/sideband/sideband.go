// Package sideband is the TCP connection over which two programs tell each
// other of their queue pairs.
package sideband

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

var longAgo = time.Unix(1, 0)

// Listen listens on a TCP address, unless no device fits the selector.
func Listen(ctx context.Context, address string, selector uverbs.Selector) (*net.TCPListener, error) {
	if _, err := uverbs.Choose(selector); err != nil {
		return nil, err
	}
	address, err := ifaddr.NumberHostZone(address)
	if err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// Accept waits for a connection until ctx ends. Calls must not overlap.
func Accept(ctx context.Context, listener *net.TCPListener) (conn *net.TCPConn, err error) {
	defer interrupt(ctx, listener.SetDeadline)()
	if conn, err = listener.AcceptTCP(); err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return conn, err
}

// Dial connects to a TCP address, unless no device fits the selector.
func Dial(ctx context.Context, address string, selector uverbs.Selector, timeout time.Duration) (*net.TCPConn, error) {
	if _, err := uverbs.Choose(selector); err != nil {
		return nil, err
	}
	address, err := ifaddr.NumberHostZone(address)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", address)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("%w (start the server first)", err)
	} else if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// OnPath makes an error of RDMA traffic name both ends, whose addresses may not
// be those of the TCP connection.
func OnPath(local uverbs.Address, peer uverbs.Endpoint, err error) error {
	to := peer.GID.String()
	if peer.GID == (uverbs.GID{}) {
		to = fmt.Sprint("LID ", peer.LID)
	}
	return fmt.Errorf("from %s (%s) to %s: %w", local.GID, local.Device, to, err)
}

// interrupt makes the end of ctx expire a deadline, until stop clears that.
func interrupt(ctx context.Context, setDeadline func(time.Time) error) (stop func()) {
	expired := make(chan struct{})
	unwatch := context.AfterFunc(ctx, func() {
		_ = setDeadline(longAgo) // fails only after Close, which interrupts too
		close(expired)
	})
	return func() {
		if !unwatch() {
			<-expired
		}
		_ = setDeadline(time.Time{})
	}
}

// Talk runs talk, whose reads and writes on conn fail once ctx ends or the
// timeout, if it is not 0, has passed. It words what a peer's silence or
// departure makes them return.
func Talk(ctx context.Context, conn net.Conn, timeout time.Duration, talk func() error) error {
	if timeout > 0 {
		if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
			return err
		}
	}
	defer interrupt(ctx, conn.SetDeadline)()
	switch err := talk(); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the peer %s did not answer within %v: %w", conn.RemoteAddr(), timeout, os.ErrDeadlineExceeded)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return fmt.Errorf("the peer %s closed the connection early, and its own output may say why: %w", conn.RemoteAddr(), io.ErrUnexpectedEOF)
	default:
		return err
	}
}

// Open opens the device for RDMA with the peer of conn. Where the selector
// leaves the choice open, that is the one with conn's local address, if any.
func Open(conn *net.TCPConn, selector uverbs.Selector) (*uverbs.Context, uverbs.Address, error) {
	address, err := choose(selector, ipOf(conn.LocalAddr()), ipOf(conn.RemoteAddr()))
	if err != nil {
		return nil, address, err
	}
	device, err := uverbs.Open(address.Device)
	return device, address, err
}

func choose(selector uverbs.Selector, local, peer netip.Addr) (uverbs.Address, error) {
	if peer.IsLoopback() {
		return uverbs.Choose(selector)
	}
	if !selector.Peer.IsValid() {
		selector.Peer = peer
	}
	if exact := selector; !selector.Source.IsValid() {
		exact.Source = local
		if address, err := uverbs.Choose(exact); err == nil {
			return address, nil
		}
	}
	return uverbs.Choose(selector)
}

func ipOf(address net.Addr) netip.Addr { return address.(*net.TCPAddr).AddrPort().Addr().Unmap() }
