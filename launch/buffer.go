//go:build amd64 || arm64

package main

import (
	"syscall"
	"unsafe"
)

// buffer builds a C string on the stack. What does not fit is dropped.
type buffer struct {
	bytes  [syscall.PathMax]byte
	length int
}

func (b *buffer) add(s string) { b.length += copy(b.bytes[b.length:len(b.bytes)-1], s) }

// addWithNumber adds s, with number in place of "#".
func (b *buffer) addWithNumber(s string, number int) {
	for i := range len(s) {
		if s[i] == '#' {
			b.addNumber(number)
		} else {
			b.add(s[i : i+1])
		}
	}
}

func (b *buffer) addNumber(n int) {
	if n >= 10 {
		b.addNumber(n / 10)
	}
	b.add("0123456789"[n%10:][:1])
}

// addOwnDirectory fills an empty buffer with this program's directory and a slash. Without /proc
// that is the root directory, and never the working directory, which is the job's.
func (b *buffer) addOwnDirectory() {
	link := unsafe.StringData("/proc/self/exe\x00")
	n, _, errno := syscall.RawSyscall6(syscall.SYS_READLINKAT, 0, uintptr(unsafe.Pointer(link)),
		uintptr(unsafe.Pointer(&b.bytes)), uintptr(len(b.bytes)-1), 0, 0)
	if errno != 0 {
		b.add("/")
		return
	}
	for b.length = int(n); b.length > 1 && b.bytes[b.length-1] != '/'; b.length-- {
		b.bytes[b.length-1] = 0
	}
}

func (b *buffer) writeTo(file uintptr) {
	_, _, _ = syscall.RawSyscall(syscall.SYS_WRITE, file, uintptr(unsafe.Pointer(&b.bytes)), uintptr(b.length))
}

// cString is the bytes at p, up to the first zero.
func cString(p *byte) []byte {
	n := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(p), n)) != 0 {
		n++
	}
	return unsafe.Slice(p, n)
}
