// Package ringbuf creates and uses PSRDADA ring buffers: blocks of System V
// shared memory that one writer fills and up to eight readers empty. The
// segments and semaphores are those of PSRDADA 1.0 and 1.1, so either end may
// be a C program such as dada_dbdisk or dspsr.
//
// Data moves in transfers, each a run of whole blocks and then a last block
// of any length. [Writer.Commit] publishes a whole block and [Writer.End] the
// last one. Every reader sees every block, and the slowest holds the writer
// back, even while no process is attached in its place.
//
// Taking the writer's or a reader's lock checks the ring for the traces of a
// killed process. What is repaired is logged and listed by Repairs; what can't
// be is refused with [ErrDamaged].
//
// Package dada adds headers and files, and package capture fills a ring from
// the network.
package ringbuf
