// Package grpcbridge carries the calls and streams of generated gRPC clients
// and servers over package rpc, and so over rdma://, shm:// or tcp://.
//
// A server registers its services with a [NewRegistrar] in place of a
// grpc.Server, and a client makes its stubs from a [NewClientConn]. Status
// codes and details, metadata, deadlines, interceptors and stats handlers work
// as in gRPC. Both ends must use the bridge: the wire protocol is not HTTP/2.
//
// For TLS, run gRPC itself over package rdmacm/stream. docs/guides/grpc.md is the manual.
package grpcbridge
