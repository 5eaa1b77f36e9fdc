// Package uverbs is the RDMA verbs interface, spoken directly to the Linux
// kernel.
//
// [Choose] finds the device and GID for an address, and [Open] gives a
// [Context]. From that come protection domains ([PD]) and completion queues
// ([CQ]); from a PD come memory regions ([MR]) and queue pairs ([QP]). Two
// queue pairs are joined by exchanging an [Endpoint] and calling [QP.Connect],
// or by package rdmacm. The requests and completions are in package work.
//
// # Concurrency and closing
//
// Every object is safe for concurrent use. Closing one first closes all that
// depend on it, so closing the Context ends everything. Close is repeatable and
// wakes waiters; later calls fail with an error that matches net.ErrClosed.
// Nothing is freed by the garbage collector.
//
// # Rules of the data path
//
// The limits of real cards are enforced on every device. A send slot is free
// only once a completion at or after it has been polled. Each outstanding
// request holds an entry of its CQ, so that none can overrun. Posting and
// polling allocate nothing.
package uverbs
