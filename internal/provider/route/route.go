// Package route keeps a driver's encoding of an address handle out of the
// public API, which carries it from an address handle to a send.
package route

// Route is opaque to programs.
type Route struct {
	bytes [48]byte
	mtu   uint32
}

// Bytes returns the memory of r, for its provider.
func Bytes(r *Route) []byte { return r.bytes[:] }

// MTU returns the longest datagram that the route's source interface carries.
func MTU(r *Route) int { return int(r.mtu) }

// SetMTU sets what MTU returns.
func SetMTU(r *Route, mtu int) { r.mtu = uint32(mtu) }
