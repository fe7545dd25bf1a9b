package jobfile

import (
	"bytes"
	"encoding/binary"
	"math"
)

// kind is the type of a field, as Grid Engine's list library numbers it.
type kind uint32

const (
	double    kind = 2
	number    kind = 3
	boolean   kind = 6
	str       kind = 8
	list      kind = 9
	object    kind = 10
	reference kind = 11
	hostname  kind = 12
	number64  kind = 13
)

// Bounds on what a file can make the decoder do. A job with 10,000 variables has 20,000 values.
const (
	valueLimit = 200_000
	depthLimit = 16
)

// value is one field. An object is held as a list of one element.
type value struct {
	kind     kind
	number   uint64
	text     []byte
	elements []element
}

type element []value

// unpacker reads the packed form: big-endian numbers, NUL-ended strings, and lists that
// describe their own fields. After the first fault it returns zeros.
type unpacker struct {
	data    []byte
	dialect Dialect
	budget  int
	bad     bool
}

func (u *unpacker) take(n int) []byte {
	if u.bad || n < 0 || n > len(u.data) {
		u.bad = true
		return make([]byte, 8)
	}
	head := u.data[:n]
	u.data = u.data[n:]
	return head
}

func (u *unpacker) uint32() uint32 { return binary.BigEndian.Uint32(u.take(4)) }

func (u *unpacker) text() []byte {
	s := u.take(bytes.IndexByte(u.data, 0))
	u.take(1)
	return s
}

// count reads how many items follow.
func (u *unpacker) count() int { return u.spend(u.uint32()) }

// spend takes n items from the budget, and returns n, or 0 if it does not cover them.
func (u *unpacker) spend(n uint32) int {
	if int64(n) > int64(u.budget) {
		u.bad = true
	}
	if u.bad {
		return 0
	}
	u.budget -= int(n)
	return int(n)
}

func (u *unpacker) layout() []kind {
	kinds := make([]kind, u.count())
	for i := range kinds {
		u.uint32() // the field's number, which differs between releases
		kinds[i] = kind(u.uint32() & 0xff)
	}
	return kinds
}

func (u *unpacker) element(layout []kind, depth int) element {
	const standsAlone = 1
	if u.uint32() == standsAlone {
		layout = u.layout()
	}
	fields := uint32(len(layout))
	if u.dialect == SonOfGridEngine {
		fields = u.uint32()
		u.take((len(layout) + 7) / 8) // a "changed" bit for each field
	}
	if u.spend(fields) != len(layout) || depth > depthLimit || u.bad {
		u.bad = true
		return nil
	}
	e := make(element, len(layout))
	for i, k := range layout {
		e[i] = u.value(k, depth)
	}
	return e
}

func (u *unpacker) value(k kind, depth int) value {
	v := value{kind: k}
	switch k {
	case number, boolean:
		v.kind, v.number = number, uint64(u.uint32())
	case number64:
		v.kind, v.number = number, binary.BigEndian.Uint64(u.take(8))
	case double:
		v.number = binary.BigEndian.Uint64(u.take(8))
	case str, hostname:
		v.kind, v.text = str, u.text()
	case list:
		if u.uint32() != 0 {
			v.elements = u.list(depth + 1)
		}
	case object:
		if u.uint32() != 0 {
			v.elements = []element{u.element(u.layout(), depth+1)}
		}
	case reference:
	default:
		u.bad = true
	}
	return v
}

func (u *unpacker) list(depth int) (elements []element) {
	// Open Cluster Scheduler 9.1 gives no count, but says before each element that one follows.
	more := func() bool { return u.uint32() != 0 && u.spend(1) == 1 }
	if u.dialect != OpenCluster91 {
		count := u.count()
		more = func() bool { return len(elements) < count }
	}
	u.text() // the list's name
	if u.dialect == SonOfGridEngine {
		u.uint32() // its "changed" flag
	}
	layout := u.layout()
	for !u.bad && more() {
		elements = append(elements, u.element(layout, depth))
	}
	return elements
}

// field returns the field at a position, and marks the file bad unless it is of the kind expected.
func (u *unpacker) field(e element, position int, k kind) value {
	if position < 0 || position >= len(e) || e[position].kind != k {
		u.bad = true
		return value{}
	}
	return e[position]
}

func (u *unpacker) listAt(e element, position int) []element {
	return u.field(e, position, list).elements
}

func (u *unpacker) stringAt(e element, position int) string {
	return string(u.field(e, position, str).text)
}

func (u *unpacker) intAt(e element, position int) int64 {
	return int64(u.field(e, position, number).number)
}

func (u *unpacker) floatAt(e element, position int) float64 {
	return math.Float64frombits(u.field(e, position, double).number)
}
