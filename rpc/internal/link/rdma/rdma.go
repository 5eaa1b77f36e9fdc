// Package rdma is the link of rdma://: an RC queue pair.
//
// A hub holds what connections share. A server has one, and so do all clients
// of a process that have the same settings:
//
//	hub
//	├── pollers of each device    one CQ each
//	├── domains                   a PD and its pools; a client has one for each server
//	└── receivers                 an SRQ for each pair of poller and domain
//
// A connection itself has only its queue pair and two small spare blocks.
package rdma

// Network is a [link.Network] on Linux.
type Network struct{}
