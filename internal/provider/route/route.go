// Package route keeps a driver's encoding of an address handle out of the
// public API, which carries it from an address handle to a send.
package route

// Route is opaque to programs.
type Route struct{ bytes [48]byte }

// Bytes returns the memory of r, for its provider.
func Bytes(r *Route) []byte { return r.bytes[:] }
