// Package shmipc is Bind: calls between the processes of one Linux host through
// a named segment of shared memory. It needs no RDMA, no root and no daemon.
//
// Every process opens the same [Segment]. Servers register numeric ids with
// [Segment.Register]; clients use [Segment.Call], [Segment.CallBatch] to send
// several calls and wait once, or [Segment.CallInPlace] to avoid all copying.
// A call to a busy server makes no system call.
//
// A process may be killed or stopped at any instruction, since nothing in the
// segment is a lock. Calls to a dead server fail with [ErrPeerDied], and the
// survivors reclaim what it held. Processes that share a segment can read and
// overwrite all of it, so share one only among those that trust each other.
//
// docs/wire/shmipc-layout.md gives the layout and the ordering rules.
package shmipc
