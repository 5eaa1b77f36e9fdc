// Package shm is the link of shm://: two rings for each connection, in a sealed
// memfd that the server passes over a Unix socket. No client can see another's.
package shm

// Network is a [link.Network] on Linux.
type Network struct{}
