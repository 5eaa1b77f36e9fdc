// Package rdmacm connects queue pairs by IP address and port, through the
// kernel's RDMA connection manager. It interoperates with librdmacm.
//
// There are three ways in, each built on the next:
//
//   - [Dial], [Listen] and [Listener.Accept] read like package net, and give each
//     connection its own PD, CQ and queue pair.
//   - [Resolve] and [Listener.Request] stop once the device is known, for programs
//     that bring their own, or look at a request before they answer it.
//   - [Channel] and [ID] are librdmacm's single steps and events.
package rdmacm
