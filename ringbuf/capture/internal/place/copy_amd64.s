#include "textflag.h"

// func streamWords(dst, src *byte, words int)
TEXT ·streamWords(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ words+16(FP), CX

	// Pairs of words must be aligned to 16 bytes.
	TESTQ   $8, DI
	JZ      pair
	MOVQ    (SI), AX
	MOVNTIQ AX, (DI)
	ADDQ    $8, SI
	ADDQ    $8, DI
	DECQ    CX

pair:
	MOVOU  (SI), X0
	MOVNTO X0, (DI)
	ADDQ   $16, SI
	ADDQ   $16, DI
	SUBQ   $2, CX
	CMPQ   CX, $2
	JGE    pair

	TESTQ   CX, CX
	JZ      done
	MOVQ    (SI), AX
	MOVNTIQ AX, (DI)

done:
	RET

// func finishCopies()
TEXT ·finishCopies(SB), NOSPLIT, $0-0
	SFENCE
	RET
