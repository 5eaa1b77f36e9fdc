// Package connectx emulates a ConnectX-5 Ethernet card, well enough for Linux's
// unmodified mlx5_core and mlx5_ib, and for libmlx5.
//
// A Send takes this way through it:
//
//  1. The driver makes queues and keys with commands (command.go).
//  2. A program writes a work queue entry, and rings a doorbell (uar.go).
//  3. The queue pair cuts the message into RoCE packets (requester.go).
//  4. Each goes to the card itself, to its neighbour or to its cable (port.go).
//  5. The other queue pair places it and acknowledges it (responder.go).
//  6. Both write a completion (cq.go), which may raise an interrupt (eq.go).
//
// All of it runs under the one lock of a Rack, as a queue of short tasks.
//
// The card is our reading of those drivers. It shows nothing of real firmware's
// own checks, of memory ordering or of speed.
package connectx
