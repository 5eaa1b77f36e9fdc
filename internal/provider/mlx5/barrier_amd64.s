#include "textflag.h"

// Ordinary stores stay in order on amd64, also as a device sees them, and
// behind earlier loads. Stores to a write-combining page do neither: SFENCE
// holds them behind the record, and then pushes them out.

// func readBarrier()
TEXT ·readBarrier(SB), NOSPLIT, $0-0
	LFENCE
	RET

// func storeAfterReads(word *uint32, value uint32)
TEXT ·storeAfterReads(SB), NOSPLIT, $0-12
	MOVQ word+0(FP), AX
	MOVL value+8(FP), BX
	MOVL BX, (AX)
	RET

// func storeAfterWrites(word *uint32, value uint32)
TEXT ·storeAfterWrites(SB), NOSPLIT, $0-12
	MOVQ word+0(FP), AX
	MOVL value+8(FP), BX
	MOVL BX, (AX)
	RET

// func ringDoorbell(word *uint32, value uint32, register *byte, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVQ word+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ doorbell+24(FP), CX
	MOVL BX, (AX)
	SFENCE
	MOVQ CX, (DI)
	SFENCE
	RET

#define COPY8(at) \
	MOVQ at(SI)(CX*1), AX \
	MOVQ AX, at(DI)

// func ringBlueFlame(word *uint32, value uint32, register *byte, ring *block, offset, mask, size uintptr)
TEXT ·ringBlueFlame(SB), NOSPLIT, $0-56
	MOVQ word+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ ring+24(FP), SI
	MOVQ offset+32(FP), CX
	MOVQ mask+40(FP), DX
	MOVQ size+48(FP), R8
	MOVL BX, (AX)
	SFENCE

next:
	ANDQ DX, CX
	COPY8(0)
	COPY8(8)
	COPY8(16)
	COPY8(24)
	COPY8(32)
	COPY8(40)
	COPY8(48)
	COPY8(56)
	ADDQ $64, CX
	ADDQ $64, DI
	SUBQ $64, R8
	JNZ  next
	SFENCE
	RET
