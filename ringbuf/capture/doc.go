// Package capture receives a stream from the network straight into the blocks
// of a PSRDADA ring, and sends such a stream.
//
// [Listen] takes the ring's writer lock, and [Receiver.Run] turns each stream
// into one observation: a header, and a transfer that is always ended. Each
// byte is at its true time, or Run fails: what is missing is filled in and
// marked. A [Format] says where packets belong. In the RDMA modes, none that
// arrives in order is copied.
//
// [Send] is the matching sender; the wire formats that a C program or an FPGA
// needs are in docs/wire/ringbuf-senders.md.
//
// Warnings, such as loss or a refused sender, go to [log/slog.Default].
package capture
