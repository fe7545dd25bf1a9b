#include "textflag.h"

// Go functions compare the stack pointer with a bound in the current goroutine, which they find
// through thread-local storage. In this goroutine of zeros the bound is 0, so the kernel's stack serves.
GLOBL goroutine<>(SB), NOPTR, $1024
GLOBL storage<>(SB), NOPTR, $16

TEXT ·entry(SB), NOSPLIT|NOFRAME, $0-0
	LEAQ goroutine<>(SB), AX
	MOVQ AX, storage<>(SB)
	MOVQ $158, AX             // arch_prctl
	MOVQ $0x1002, DI          // ARCH_SET_FS
	LEAQ storage<>+8(SB), SI  // Go reads -8(FS)
	SYSCALL

	MOVQ SP, AX
	SUBQ $16, SP
	MOVQ AX, 0(SP)
	CALL ·start(SB)
	UNDEF
