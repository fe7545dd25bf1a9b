package gpu

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// Kind is what units that are alike have in common. Its text is one word that a scheduler can carry and match:
//
//	Tesla_T4:16G:7.5
//	NVIDIA_A100-SXM4-80GB_MIG_3g.40gb:40G:8:slice
type Kind string

// Kind is the device's kind. Memory or capability is 0 where it is unknown.
func (d Device) Kind() Kind {
	name := strings.Map(func(r rune) rune {
		if r >= '0' && r <= '9' || r >= 'A' && r <= 'Z' || r >= 'a' && r <= 'z' || r == '-' || r == '.' {
			return r
		}
		return '_'
	}, cmp.Or(d.Name, "unknown"))
	kind := fmt.Sprintf("%.80s:%s:%g", name, Size(d.NominalMiB()), d.Capability)
	if d.Slice != nil {
		kind += ":slice"
	}
	return Kind(kind)
}

// Device is a unit of the kind, to try a request on.
func (k Kind) Device() Device {
	fields := append(strings.Split(string(k), ":"), "", "", "")
	d := Device{Name: strings.ReplaceAll(fields[0], "_", " ")}
	if size := ParseSize(fields[1]); size > 0 {
		d.MemoryTotalMiB = &size
	}
	d.Capability, _ = strconv.ParseFloat(fields[2], 64)
	if fields[3] == "slice" {
		d.Slice = new(0)
	}
	return d
}

// Size writes an amount of memory as a request would: 10G, or 1536M.
func Size(mib int64) string {
	if mib%1024 == 0 {
		return strconv.FormatInt(mib/1024, 10) + "G"
	}
	return strconv.FormatInt(mib, 10) + "M"
}

// ParseSize reads what Size has written, and is 0 for other text.
func ParseSize(text string) (mib int64) {
	mib, _ = strconv.ParseInt(text[:max(len(text)-1, 0)], 10, 32)
	switch {
	case strings.HasSuffix(text, "G"):
		return mib << 10
	case strings.HasSuffix(text, "M"):
		return mib
	}
	return 0
}
