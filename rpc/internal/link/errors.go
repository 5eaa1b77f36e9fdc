package link

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

var (
	// ErrBadURL is rpc.ErrBadURL.
	ErrBadURL = errors.New("rpc: bad URL")
	// ErrPeerClosed is the orderly end of a link.
	ErrPeerClosed = errors.New("the peer closed the connection")
)

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// Permanent marks an error that trying again won't cure.
func Permanent(err error) error { return permanentError{err} }

// IsPermanent tells whether trying again is pointless.
func IsPermanent(err error) bool {
	_, marked := errors.AsType[permanentError](err)
	return marked || errors.Is(err, ErrBadURL) || errors.Is(err, wire.ErrProtocol) || errors.Is(err, errors.ErrUnsupported)
}

type briefError struct {
	error
	brief string
}

func (e briefError) Unwrap() error { return e.error }

// WithBrief gives an error a second wording, which fits a refusal.
func WithBrief(err error, brief string) error { return briefError{err, brief} }

// Brief returns what a refused client is told of err.
func Brief(err error) string {
	if long, ok := errors.AsType[briefError](err); ok {
		return long.brief
	}
	return err.Error()
}

// CheckHostPort refuses an address that is not HOST:PORT.
func CheckHostPort(address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil && port == "" {
		err = errors.New("the port is missing")
	}
	if err == nil {
		_, err = net.DefaultResolver.LookupPort(context.Background(), "tcp", port)
	}
	if err != nil {
		return fmt.Errorf("%w: want HOST:PORT: %w", ErrBadURL, err)
	}
	return nil
}
