#include "textflag.h"

// A card is in the outer shareable domain, which Go's atomics don't reach.
#define OSHLD $1
#define OSHST $2
#define ST $14

// func readBarrier()
TEXT ·readBarrier(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET

// func storeAfterReads(word *uint32, value uint32)
TEXT ·storeAfterReads(SB), NOSPLIT, $0-12
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSHLD
	MOVW  R1, (R0)
	RET

// func storeAfterWrites(word *uint32, value uint32)
TEXT ·storeAfterWrites(SB), NOSPLIT, $0-12
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSHST
	MOVW  R1, (R0)
	RET

// func ringDoorbell(word *uint32, value uint32, register *byte, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  doorbell+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	MOVD  R3, (R2)
	DSB   ST
	RET

// func ringBlueFlame(word *uint32, value uint32, register *byte, ring *block, offset, mask, size uintptr)
TEXT ·ringBlueFlame(SB), NOSPLIT, $0-56
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  ring+24(FP), R3
	MOVD  offset+32(FP), R4
	MOVD  mask+40(FP), R5
	MOVD  size+48(FP), R6
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST

	// One instruction for each block: these CPUs combine little else.
next:
	AND  R5, R4
	ADD  R3, R4, R7
	VLD4 (R7), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4 [V0.D2, V1.D2, V2.D2, V3.D2], (R2)
	ADD  $64, R4
	ADD  $64, R2
	SUBS $64, R6
	BNE  next
	DSB  ST
	RET

// func ringBlock(word *uint32, value uint32, register *byte, wqe *block)
TEXT ·ringBlock(SB), NOSPLIT, $0-32
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  wqe+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	VLD4  (R3), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4  [V0.D2, V1.D2, V2.D2, V3.D2], (R2)
	DSB   ST
	RET
