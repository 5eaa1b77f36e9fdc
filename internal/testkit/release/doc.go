// Package release holds the tests of what users get: the binaries of make dist,
// the module as a dependency, and the code in the documentation.
package release
