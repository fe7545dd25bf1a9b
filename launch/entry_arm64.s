#include "textflag.h"

// Go functions compare the stack pointer with a bound in the current goroutine.
// In this goroutine of zeros the bound is 0, so the kernel's stack serves.
GLOBL goroutine<>(SB), NOPTR, $1024

TEXT ·entry(SB), NOSPLIT|NOFRAME, $0-0
	MOVD $goroutine<>(SB), g
	MOVD RSP, R0
	SUB  $32, RSP
	MOVD R0, 8(RSP)
	BL   ·start(SB)
	UNDEF
