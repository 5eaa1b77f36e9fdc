// Package cli is how our commands read sizes, print and end.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
)

// Exit statuses.
const (
	ExitOK      = 0
	ExitFailure = 1
	ExitUsage   = 2
)

// ErrReported makes a command fail without a further message, after it has
// printed what is wrong as its result.
var ErrReported = errors.New("failed, as reported")

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usagef returns an error that says that the command line is wrong.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// ExitStatus returns the status with which err ends a command.
func ExitStatus(err error) int {
	switch {
	case err == nil:
		return ExitOK
	case errors.As(err, new(usageError)):
		return ExitUsage
	}
	return ExitFailure
}

// SignalContext returns a context that ends at SIGINT or SIGTERM. A second
// signal kills the process, so that a stuck shutdown can be ended.
func SignalContext() (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// Listening prints the line by which scripts know that a server is ready.
func Listening(stderr io.Writer, address string) {
	fmt.Fprintln(stderr, "listening on", Safe(address))
}
