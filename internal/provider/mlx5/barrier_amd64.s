#include "textflag.h"

// Ordinary stores stay in order on amd64, also as a device sees them, and
// behind earlier loads. Stores to a write-combining page do neither: SFENCE
// holds them behind the record, and then pushes them out.

// func readBarrier()
TEXT ·readBarrier(SB), NOSPLIT, $0-0
	LFENCE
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

#define COPY8(from, at) \
	MOVQ at(from), AX \
	MOVQ AX, at(DI)

#define COPY_BLOCK(from) \
	COPY8(from, 0)  \
	COPY8(from, 8)  \
	COPY8(from, 16) \
	COPY8(from, 24) \
	COPY8(from, 32) \
	COPY8(from, 40) \
	COPY8(from, 48) \
	COPY8(from, 56)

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
	LEAQ (SI)(CX*1), BX
	COPY_BLOCK(BX)
	ADDQ $64, CX
	ADDQ $64, DI
	SUBQ $64, R8
	JNZ  next
	SFENCE
	RET

// func ringBlock(word *uint32, value uint32, register *byte, wqe *block)
TEXT ·ringBlock(SB), NOSPLIT, $0-32
	MOVQ word+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ wqe+24(FP), SI
	MOVL BX, (AX)
	SFENCE
	COPY_BLOCK(SI)
	SFENCE
	RET
