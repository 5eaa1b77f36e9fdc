package work

import "fmt"

// Completion reports the end of one request. If Status is not Success, only
// ID, Status, Op, QPN and VendorError are set.
type Completion struct {
	ID     uint64
	Status Status
	// Op is the operation of the [Send], or OpBind, OpRecv or OpRecvWriteImm.
	Op    Op
	Flags CompletionFlags
	// SL is the service level of a UD message.
	SL uint8
	// Length is the number of bytes received, read, or written by the peer's
	// OpWriteImm. It means nothing for a send or a write.
	Length uint32
	// Imm is the immediate data under HasImm, and the revoked key under
	// HasInvalidate.
	Imm uint32
	// QPN is the number of the local queue pair.
	QPN uint32
	// VendorError is the device's own code for a failure.
	VendorError uint32

	// The rest describe the sender of a UD message.
	SourceQPN uint32
	SourceLID uint16
	PKeyIndex uint16
	PathBits  uint8
}

// CompletionFlags say what came with a received message.
type CompletionFlags uint8

// The completion flags.
const (
	HasGRH        CompletionFlags = 1 << 0 // a datagram's first GRHSize bytes hold a routing header
	HasImm        CompletionFlags = 1 << 1
	ChecksumOK    CompletionFlags = 1 << 2 // the device checked the IP and TCP or UDP checksums
	HasInvalidate CompletionFlags = 1 << 3
)

// Err returns nil for a success. Otherwise the error describes the request,
// explains the likely cause and wraps the [Status].
func (c *Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return c.failure()
}

func (c *Completion) failure() error {
	vendor := ""
	if c.VendorError != 0 {
		vendor = fmt.Sprintf(" (vendor error %#x)", c.VendorError)
	}
	return fmt.Errorf("%s %d on QP %d%s: %w", c.Op.String(), c.ID, c.QPN, vendor, c.Status)
}
