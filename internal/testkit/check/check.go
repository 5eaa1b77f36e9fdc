// Package check has the assertions that the tests of all packages share.
package check

import (
	"errors"
	"strings"
	"testing"
	"time"
)

// Patience bounds a wait in a test. A guest on a busy host may stand still for
// many seconds.
const Patience = 90 * time.Second

// Must returns value, and panics if there is an error. It suits set-up that
// can't fail unless the test is wrong, and child processes.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// OK ends the test if there is an error.
func OK(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Is ends the test unless err matches target and says each of the texts.
func Is(tb testing.TB, err, target error, texts ...string) {
	tb.Helper()
	if !errors.Is(err, target) {
		tb.Fatalf("got the error %v, want one that matches %q", err, target)
	}
	if len(texts) > 0 {
		Says(tb, err, texts...)
	}
}

// Says ends the test unless there is an error that says each of the texts.
func Says(tb testing.TB, err error, texts ...string) {
	tb.Helper()
	if err == nil {
		tb.Fatalf("got no error, want one that says %q", texts)
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			tb.Fatalf("the error %q doesn't say %q", err, text)
		}
	}
}

// Eventually waits until holds returns true, and ends the test after Patience.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > Patience {
			tb.Fatalf("gave up waiting: %s", what)
		}
	}
}
