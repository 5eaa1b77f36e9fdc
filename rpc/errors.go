package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A Code tells what kind of failure ended a call. The numbers are gRPC's.
// Applications may use further ones.
type Code uint16

// The codes. Those with a comment are also produced by this package.
const (
	OK                 Code = iota
	Canceled                // the context was cancelled, or the client closed
	Unknown                 // the handler returned an error without a code
	InvalidArgument         // the method name or the metadata can't be sent
	DeadlineExceeded        // the deadline passed
	NotFound                //
	AlreadyExists           //
	PermissionDenied        //
	ResourceExhausted       // a message is larger than the maximum
	FailedPrecondition      // a Buffer is still in use by a failed call
	Aborted                 //
	OutOfRange              //
	Unimplemented           // the server has no such method
	Internal                // the handler panicked
	Unavailable             // there is no connection, or it was lost
	DataLoss                //
	Unauthenticated         //
)

var codeNames = [...]string{
	"ok", "canceled", "unknown", "invalid argument", "deadline exceeded", "not found",
	"already exists", "permission denied", "resource exhausted", "failed precondition", "aborted",
	"out of range", "unimplemented", "internal", "unavailable", "data loss", "unauthenticated",
}

func (c Code) String() string {
	if int(c) < len(codeNames) {
		return codeNames[c]
	}
	return "code " + strconv.Itoa(int(c))
}

// ErrNotSent matches, with [errors.Is], the error of a call that never reached
// its handler and never will, so that it is safe to repeat. After any other
// error the handler may have run.
var ErrNotSent = errors.New("rpc: the call was not sent")

// ErrBadURL matches the error of [Dial] or [Server.Listen] for a malformed URL.
var ErrBadURL = link.ErrBadURL

// An Error is the failure of a call. A handler returns one to choose the code.
//
// With [errors.Is], the codes Canceled and DeadlineExceeded match the errors
// of package context, and a local cause, such as [net.ErrClosed], matches too.
type Error struct {
	Code    Code
	Message string

	cause   error
	notSent bool
}

// Errorf returns an [*Error]. The format is that of [fmt.Errorf].
func Errorf(code Code, format string, args ...any) error {
	return newError(code, format, args...)
}

func newError(code Code, format string, args ...any) *Error {
	err := fmt.Errorf(format, args...)
	return &Error{Code: code, Message: err.Error(), cause: err}
}

// Error gives the code and the message. Since the message may come from a
// peer, one with control characters is quoted.
func (e *Error) Error() string {
	text := "rpc: " + e.Code.String()
	if e.Message != "" {
		text += ": " + wire.Printable(e.Message)
	}
	if e.notSent {
		text += " (not sent)"
	}
	return text
}

func (e *Error) Unwrap() error { return e.cause }

// Is implements the matches that [Error] and [ErrNotSent] describe.
func (e *Error) Is(target error) bool {
	return target == ErrNotSent && e.notSent ||
		target == context.Canceled && e.Code == Canceled ||
		target == context.DeadlineExceeded && e.Code == DeadlineExceeded
}

// unsent returns a copy of e that matches ErrNotSent.
func (e *Error) unsent() *Error {
	marked := *e
	marked.notSent = true
	return &marked
}

// CodeOf returns the code of err: OK for nil, that of an [*Error] in its chain,
// Canceled or DeadlineExceeded for a context's error, and otherwise Unknown.
func CodeOf(err error) Code {
	if err == nil {
		return OK
	}
	if e, ok := errors.AsType[*Error](err); ok && e.Code != OK {
		return e.Code
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return DeadlineExceeded
	case errors.Is(err, context.Canceled):
		return Canceled
	}
	return Unknown
}

// wireError gives what a client is told of a handler's error.
func wireError(err error) (Code, string) {
	var text string
	if e, ok := err.(*Error); ok { //nolint:errorlint // the words of a wrapper are kept
		text = e.Message
	} else {
		text = err.Error()
	}
	if len(text) > wire.MaxErrorText {
		text = strings.ToValidUTF8(text[:wire.MaxErrorText], "")
	}
	return CodeOf(err), text
}

// contextError describes the end of a context that is done.
func contextError(ctx context.Context) *Error {
	cause := context.Cause(ctx)
	if errors.Is(cause, ErrNotSent) || errors.Is(cause, io.EOF) {
		// That is another call's failure, as in an errgroup. This one may have
		// run, and if it is a stream, has not reached its end.
		cause = fmt.Errorf("%w, because of: %s", ctx.Err(), cause.Error())
	}
	return newError(CodeOf(ctx.Err()), "%w", cause)
}

func tooLarge(what string, size, limit int) *Error {
	return newError(ResourceExhausted, "the %s has %d bytes, and max_message_size_byte allows %d", what, size, limit)
}

var (
	errClientClosed = &Error{Code: Canceled, Message: "the client is closed", cause: net.ErrClosed}
	errServerClosed = fmt.Errorf("rpc: the server is closed: %w", net.ErrClosed)
	errDrained      = errors.New("the server is shutting down")
	errDamaged      = errors.New("an RDMA Read brought other bytes than were offered: " +
		"Soft-RoCE may have retried it wrongly, or a Buffer was changed while in use")
)
