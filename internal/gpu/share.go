package gpu

import (
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
)

// Share is a part of a unit's memory. The zero value stands for the whole unit.
type Share struct {
	MiB int64 `json:"mib"`
	// ID is the same for all that hold this one share, as a job and a qwrap inside it do.
	ID string `json:"id"`
}

// NewShare names a share after a key that no other holder has. It is the zero value if mib is 0.
func NewShare(mib int64, key string) Share {
	if mib == 0 {
		return Share{}
	}
	return Share{mib, fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(key)))}
}

// String is short enough for the name of a gate, and empty for the whole unit.
func (s Share) String() string {
	if s.MiB == 0 {
		return ""
	}
	return strconv.FormatInt(s.MiB, 10) + "M" + s.ID
}

// ParseShare takes what it cannot read for the whole unit.
func ParseShare(text string) Share {
	size, id, _ := strings.Cut(text, "M")
	mib, err := strconv.ParseInt(size, 10, 32)
	if err != nil || mib <= 0 || id == "" {
		return Share{}
	}
	return Share{mib, id}
}
