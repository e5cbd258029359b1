#include "textflag.h"

// A device is in the outer shareable domain. Only DSB waits for a store to a
// write-combining register to leave the CPU.
#define DMB_OSHLD DMB $1
#define DMB_OSHST DMB $2
#define DMB_OSH DMB $3
#define DSB_ST DSB $14

// func publish(record *uint32, value uint32)
TEXT ·publish(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	DMB_OSHST
	MOVW  R1, (R0)
	RET

// func acquire()
TEXT ·acquire(SB), NOSPLIT, $0-0
	DMB_OSHLD
	RET

// func consume(record *uint32, value uint32)
TEXT ·consume(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	DMB_OSH
	MOVW  R1, (R0)
	RET

// func ringDoorbell(record *uint32, value uint32, register uintptr, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  doorbell+24(FP), R3
	DMB_OSHST
	MOVW  R1, (R0)
	DSB_ST
	MOVD  R3, (R2)
	DSB_ST
	RET

// func ringBlueFlame(record *uint32, value uint32, register uintptr, ring unsafe.Pointer, at, mask, size uintptr)
TEXT ·ringBlueFlame(SB), NOSPLIT, $0-56
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  ring+24(FP), R3
	MOVD  at+32(FP), R4
	MOVD  mask+40(FP), R5
	MOVD  size+48(FP), R6
	DMB_OSHST
	MOVW  R1, (R0)
	DSB_ST

block:
	ADD    R3, R4, R7
	VLD4   (R7), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4   [V0.D2, V1.D2, V2.D2, V3.D2], (R2)
	ADD    $64, R2
	ADD    $64, R4
	AND    R5, R4
	SUBS   $64, R6
	BGT    block
	DSB_ST
	RET
