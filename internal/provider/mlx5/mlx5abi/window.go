package mlx5abi

// A memory window is bound or invalidated by a UMR WQE, which rewrites the
// card's record of a key. After the control segment come a UMRCtrlSeg, an
// MkeySeg and, for a bind, a block that starts with a KLMSeg.

// OpUMR is the opcode of that WQE.
const OpUMR = 0x25

// CtrlSmallFence holds a WQE back until the UMR before it is done.
const CtrlSmallFence = 1 << 5

// UMRCtrlSeg says what a UMR changes.
type UMRCtrlSeg struct {
	Flags        uint8
	_            [3]byte
	KLMOctowords BE16 // the size of the ranges, in segments
	_            [2]byte
	MkeyMask     BE64
	_            [32]byte
}

// The bits of UMRCtrlSeg.Flags.
const (
	UMRCheckQPN          = 1 << 3 // fail unless the key belongs to this queue pair
	UMRTranslationOffset = 1 << 4
	UMRCheckFree         = 1 << 5 // fail unless the key is unbound
	UMRInline            = 1 << 7
)

// The bits of UMRCtrlSeg.MkeyMask, each for a field of MkeySeg.
const (
	MaskLen         = 1 << 0
	MaskStartAddr   = 1 << 6
	MaskKey         = 1 << 13
	MaskQPN         = 1 << 14
	MaskLocalWrite  = 1 << 18
	MaskRemoteRead  = 1 << 19
	MaskRemoteWrite = 1 << 20
	MaskAtomic      = 1 << 21
	MaskFree        = 1 << 29
)

// MkeySeg has the new values.
type MkeySeg struct {
	Free        uint8
	_           uint8
	AccessFlags uint8
	_           uint8
	QPNMkey     BE32 // the owning queue pair, and the key's low byte
	_           [8]byte
	StartAddr   BE64
	Len         BE64
	_           [32]byte
}

// KLMSeg is the range of a region that a window opens.
type KLMSeg struct {
	ByteCount, Mkey BE32
	Address         BE64
}

// Values in an MkeySeg.
const (
	MkeyFree        = 1 << 6
	MkeyRemoteRead  = 1 << 4
	MkeyRemoteWrite = 1 << 5
	MkeyAtomic      = 1 << 6
	MkeyNoQPN       = 0xffffff
)
