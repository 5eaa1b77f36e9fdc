// Package rpc makes remote procedure calls over RDMA, shared memory or TCP.
//
// A [Server] has named methods that take bytes and return bytes. A [Client]
// keeps many calls in flight, passes deadlines and cancellation on to the
// handler, and reconnects by itself. The URL chooses the transport:
//
//	rdma://HOST:PORT   RoCE or InfiniBand (Linux)
//	shm://NAME         shared memory on one host (Linux)
//	tcp://HOST:PORT    anywhere
//
// [Client.OpenStream] and [Server.HandleStream] carry streams of messages.
//
// A failed call returns an [*Error] with a [Code]. If it matches [ErrNotSent]
// the handler never saw the call; otherwise it may have run. No call is ever
// run twice.
//
// No transport authenticates or encrypts. docs/guides/rpc.md is the manual, and
// docs/wire/rpc-protocol.md specifies the wire format.
package rpc
