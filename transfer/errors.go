package transfer

import (
	"errors"
	"fmt"
	"net"
)

// The errors to test for, with [errors.Is]. After a Close, errors match
// [net.ErrClosed].
var (
	// ErrBadTicket means that a ticket is cut, altered or forged.
	ErrBadTicket = errors.New("not a valid ticket")
	// ErrRevoked means that the owner revoked the ticket, or closed a region of it
	// or its engine.
	ErrRevoked = errors.New("the owner revoked the ticket, or closed its memory")
	// ErrOwnerGone means that the engine which made the ticket has ended.
	ErrOwnerGone = errors.New("the ticket's owner has ended")
	// ErrUnreachable means that the owner couldn't be reached within
	// [Config.Timeout]. A later batch may succeed. It is the only error after
	// which a write may still land.
	ErrUnreachable = errors.New("the owner can't be reached")
	// ErrInvalid means that an argument or an item was refused, as for being
	// out of bounds. Nothing was sent.
	ErrInvalid = errors.New("invalid argument")
	// ErrSkipped is the result of a good item in a batch that has an invalid one.
	ErrSkipped = errors.New("not sent, because another item of the batch is invalid")
	// ErrLimit means that there are too many items, parts, tickets, peers or
	// waiting notifications.
	ErrLimit = errors.New("over a limit")
)

var (
	errEngineClosed = closedError("the engine")
	errRegionClosed = closedError("the region")
	errRemoteClosed = closedError("the Remote")
)

type closedError string

func (e closedError) Error() string { return string(e) + " is closed" }
func (closedError) Unwrap() error   { return net.ErrClosed }

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

func limitf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrLimit, fmt.Sprintf(format, args...))
}

// failure words the error of an exported function, or returns nil.
func failure(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("transfer: %s: %w", operation, err)
}

// isFinal reports whether err means that a ticket will never work again.
func isFinal(err error) bool {
	return errors.Is(err, ErrRevoked) || errors.Is(err, ErrOwnerGone) || errors.Is(err, ErrBadTicket)
}
