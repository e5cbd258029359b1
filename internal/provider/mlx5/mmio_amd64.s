#include "textflag.h"

// amd64 keeps stores to ordinary memory in order, and after earlier loads. Stores
// to write-combining memory are ordered and flushed only by SFENCE.

// func publish(record *uint32, value uint32)
TEXT ·publish(SB), NOSPLIT, $0-12
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVL BX, (AX)
	RET

// func consume(record *uint32, value uint32)
TEXT ·consume(SB), NOSPLIT, $0-12
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVL BX, (AX)
	RET

// func ringDoorbell(record *uint32, value uint32, register uintptr, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ doorbell+24(FP), CX
	MOVL BX, (AX)
	SFENCE
	MOVQ CX, (DI)
	SFENCE
	RET

#define COPY8(offset) \
	MOVQ offset(SI)(DX*1), AX \
	MOVQ AX, offset(DI)

// func ringBlueFlame(record *uint32, value uint32, register uintptr, ring unsafe.Pointer, at, mask, size uintptr)
TEXT ·ringBlueFlame(SB), NOSPLIT, $0-56
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ ring+24(FP), SI
	MOVQ at+32(FP), DX
	MOVQ mask+40(FP), R8
	MOVQ size+48(FP), CX
	MOVL BX, (AX)
	SFENCE

block:
	COPY8(0)
	COPY8(8)
	COPY8(16)
	COPY8(24)
	COPY8(32)
	COPY8(40)
	COPY8(48)
	COPY8(56)
	ADDQ $64, DI
	ADDQ $64, DX
	ANDQ R8, DX
	SUBQ $64, CX
	JGT  block
	SFENCE
	RET
