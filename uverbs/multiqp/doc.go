// Package multiqp joins two programs by 1 to 16 RC queue pairs on one
// completion queue. TCP sets them up and controls them; RDMA carries the data.
// Each queue pair has its own flow label, so that a bond or ECMP can give each
// its own link.
//
// [Dial] and [Listener.Accept] give a [Conn], which stripes streams of any size
// over the queue pairs, in order and checked, and rebuilds those that fail.
// [Exchange] and [Listener.Answer] speak the fixed exchange of the
// RoCEv2_learn C programs instead: one message each way on every queue pair.
package multiqp
