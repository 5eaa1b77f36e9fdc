// Package flush explains a failed completion on a connection.
//
// A flushed completion has no cause of its own: it says only that the queue
// pair is in the error state. Usually the connection manager put it there, and
// then the connection knows why.
package flush

import (
	"fmt"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Cause returns why a request on conn's queue pair failed, or nil if it didn't.
// Give it the first failed completion, since the later ones are all flushed.
//
// The result matches conn.Err() if the connection has ended. It matches the
// completion's status too, unless that is a flush which the end explains.
// conn is nil for a queue pair that was connected by hand.
//
// Cause waits for no peer and no timer, so a shared poller may call it.
func Cause(conn *rdmacm.Conn, done *work.Completion) error {
	if done.Status == work.Success {
		return nil
	}
	var ended error
	if conn != nil {
		ended = conn.Err()
	}
	return Explain(ended, done)
}

// Explain is Cause for a failed completion, given why its connection has ended, if it has.
func Explain(ended error, done *work.Completion) error {
	switch {
	case ended == nil && done.Status == work.Flushed:
		return fmt.Errorf("the device stopped the queue pair, after an error in either end's requests or in the device: %w", done.Err())
	case ended == nil:
		return done.Err()
	case done.Status == work.Flushed:
		return ended
	}
	return fmt.Errorf("%w, after %w", ended, done.Err())
}
