// Package transfer moves batches of bytes between the registered memory of two
// processes, with RDMA Reads and Writes. It suits KV caches, model weights and
// checkpoints. The owner's CPU takes no part, and nothing is copied.
//
//  1. Each process opens an [Engine], and registers memory as a [Region].
//  2. The owner exports regions as a [Ticket], whose text travels by any channel.
//  3. A holder connects with that text, and gets a [Remote].
//  4. It reads and writes with a [Batch], which may carry a notification.
//
// A batch is spread over all the devices that reach the owner, and outlives the
// failure of some. Control traffic goes by package rpc, over TCP.
//
// Everything but a Batch is safe for concurrent use. The manual is
// docs/guides/transfer.md.
package transfer
