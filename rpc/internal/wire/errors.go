// Package wire is the protocol of package rpc, as docs/wire/rpc-protocol.md specifies
// it: the hello, frames, credits and windows. It does no I/O.
package wire

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

// ErrProtocol matches the error for anything that the protocol doesn't allow.
var ErrProtocol = errors.New("protocol violation")

// Violation returns an error that matches [ErrProtocol].
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// Printable quotes text that could upset a terminal, such as a peer may send.
func Printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}
