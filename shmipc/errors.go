//go:build linux

package shmipc

import (
	"context"
	"errors"
	"fmt"
	"net"
)

// Errors to match with [errors.Is]. Use after Close matches [net.ErrClosed],
// and a segment that no process has open matches [io/fs.ErrNotExist].
var (
	// ErrUnknownID means that no server has the id. The call did not run.
	ErrUnknownID = errors.New("no server has registered this id")
	// ErrRegistered means that a live server already has the id.
	ErrRegistered = errors.New("a live server has already registered this id")
	// ErrPeerDied means that the server ended without answering. The call may
	// have run, unless the error matches ErrUnknownID too.
	ErrPeerDied = errors.New("the server died or closed the segment")
	// ErrNested refuses a call under a handler's context.
	ErrNested = errors.New("a handler may not make calls; let its client send both in one batch")
	// ErrTooLarge refuses a call or batch that the segment could never hold.
	ErrTooLarge = errors.New("too large for the segment")
	// ErrCorrupt means that something has overwritten or truncated the segment.
	// It is made anew once all its processes have closed it.
	ErrCorrupt = errors.New("the segment is corrupt")
)

var errClosed = fmt.Errorf("segment closed: %w", net.ErrClosed)

// A HandlerError is the error, or the panic, of a handler in the server.
// It matches [context.DeadlineExceeded] and [ErrNested] if the original did.
type HandlerError struct {
	// Message is the text of the error, cut to 384 bytes.
	Message string

	cause error
}

func (e *HandlerError) Error() string { return fmt.Sprintf("the handler failed: %q", e.Message) }

func (e *HandlerError) Unwrap() error { return e.cause }

// A ShortOutputError reports that the handler ran, and its output needs more
// room than the caller gave.
type ShortOutputError struct {
	Need, Have int
}

func (e *ShortOutputError) Error() string {
	return fmt.Sprintf("the output needs %d bytes, and the caller gave room for %d", e.Need, e.Have)
}

func corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// An outcome says how the server ended a call. The values are part of the layout.
type outcome uint32

const (
	outcomeOK outcome = iota + 1
	outcomeFailed
	outcomeDeadline
	outcomeNested
	outcomeShortOutput
	outcomeUnknownID
	outcomeBadRequest
)

func outcomeOf(err error) outcome {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return outcomeDeadline
	case errors.Is(err, ErrNested):
		return outcomeNested
	}
	return outcomeFailed
}

func (o outcome) cause() error {
	switch o {
	case outcomeDeadline:
		return context.DeadlineExceeded
	case outcomeNested:
		return ErrNested
	default:
		return nil
	}
}
