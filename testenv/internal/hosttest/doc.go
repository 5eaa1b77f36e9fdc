// Package hosttest holds the tests that look at testenv's guests from the host.
package hosttest
