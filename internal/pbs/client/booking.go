package client

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// CountLimit is more GPUs than any host has, and keeps sums from overflowing.
const CountLimit = 1 << 16

// Booking is where the scheduler has put a job's chunks. The three lists run in step:
//
//	vnodes  (node1[cpu]:ncpus=6+node1[gpu]:gpu=1)+(node2:ncpus=1:gpu=2)
//	hosts   node1:15002/0*6+node2:15002/0
//	chunks  1:ncpus=6:gpu=1:gpu_type=A100*+1:ncpus=1:gpu=2
type Booking struct{ Vnodes, Hosts, Chunks string }

// OnHost returns what is booked on this host, and how many GPUs on others.
// names is nil on the job's first host, and else lists the names of this host and its vnodes.
func (b Booking) OnHost(r place.Resources, names []string) (request place.Request, elsewhere int, err error) {
	chunks, hosts := Split(b.Vnodes, '+'), Split(b.Hosts, '+')
	if b.Vnodes == "" || len(chunks) != len(hosts) {
		return request, 0, fmt.Errorf("its exec_vnode %q does not match its hosts %q", text.Cut(b.Vnodes, 80), text.Cut(b.Hosts, 80))
	}
	filters, found := chunkFields(b.Chunks, len(chunks)), false
	var uncounted place.Request
	for i, chunk := range chunks {
		local := hostOf(hosts[i]) == hostOf(hosts[0]) && names == nil || slices.Contains(names, install.ShortHost(hostOf(hosts[i])))
		count, shareMiB := 0, int64(0)
		for _, part := range Split(strings.Trim(chunk, "()"), '+') {
			fields := Split(part, ':')
			local = local || slices.Contains(names, fields[0])
			n, err := ParseCount(ValueOf(fields, r.Count()))
			if err != nil {
				return request, 0, err
			}
			mib, _ := ParseSize(ValueOf(fields, r.Share()))
			count, shareMiB = min(count+n, CountLimit), shareMiB+mib
		}
		if !local {
			elsewhere = min(elsewhere+max(count, int(min(shareMiB, 1))), CountLimit)
			continue
		}
		found, request.Count = true, min(request.Count+count, CountLimit)
		request.ShareMiB = min(request.ShareMiB+shareMiB, math.MaxInt32)
		if count > 0 || shareMiB > 0 {
			if err := Narrow(&request, r, filters[i]); err != nil {
				return request, 0, err
			}
		} else if ValueOf(filters[i], r.Count()) == "" {
			_ = Narrow(&uncounted, r, filters[i])
		}
	}
	switch {
	case request.Count > 0: // whole GPUs hold any share
		request.ShareMiB = 0
	case request.ShareMiB > 0:
		request.Count = 1
	case elsewhere == 0: // so that the job is told that it gets none
		request = uncounted
	}
	if !found {
		return request, 0, fmt.Errorf("this host is not among its hosts %q; set PBS_MOM_NODE_NAME in pbs.conf to the server's name for it",
			text.Cut(b.Hosts, 80))
	}
	return request, elsewhere, nil
}

func hostOf(entry string) string {
	host, _, _ := strings.Cut(entry, "/")
	host, _, _ = strings.Cut(host, ":")
	return host
}

// chunkFields lists the fields of each of n chunks: "2:gpu=1" stands for two.
func chunkFields(selection string, n int) [][]string {
	filters := make([][]string, 0, n)
	for _, chunk := range Split(selection, '+') {
		fields := Split(chunk, ':')
		times, err := strconv.Atoi(fields[0])
		if err != nil {
			times = 1
		}
		for range min(times, n-len(filters)) {
			filters = append(filters, fields)
		}
	}
	return filters[:n]
}

// Narrow adds a chunk's filters. A host's GPUs are chosen together, so each meets them all.
func Narrow(request *place.Request, r place.Resources, fields []string) error {
	if value := ValueOf(fields, r.Memory()); value != "" {
		mib, err := ParseSize(value)
		if err != nil {
			return fmt.Errorf("%s: %w", r.Memory(), err)
		}
		request.MinMemoryMiB = max(request.MinMemoryMiB, mib)
	}
	if value := ValueOf(fields, r.Capability()); value != "" {
		capability, err := strconv.ParseFloat(value, 64)
		if err != nil || math.IsNaN(capability) {
			return fmt.Errorf("%s=%s is no compute capability; write it as 7.5", r.Capability(), text.Cut(value, 40))
		}
		request.MinCapability = max(request.MinCapability, capability)
	}
	for _, field := range fields {
		name, value, _ := strings.Cut(field, "=")
		if c := r.Counter(name); c != "" && Number(value) > 0 && !slices.Contains(request.Counters, c) {
			request.Counters, request.Whole = append(request.Counters, c), request.Whole || c == place.Whole
		}
	}
	if model := ValueOf(fields, r.Model()); model != "" {
		if request.Model != "" && request.Model != model {
			return fmt.Errorf("it asks for two values of %s on one host; add -l place=scatter", r.Model())
		}
		request.Model = model
	}
	return nil
}

// ParseCount takes a negative amount, which PBS accepts and runs, for none.
func ParseCount(value string) (int, error) {
	if value == "" {
		return 0, nil
	}
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return 0, fmt.Errorf("%q is no number of GPUs; define the resource with type=long", text.Cut(value, 40))
	}
	return int(min(max(n, 0), CountLimit)), nil
}

// ParseSize reads PBS's sizes, such as 20gb or 512kw, as whole MiB rounded up.
func ParseSize(value string) (int64, error) {
	digits, scale := strings.ToLower(value), 1.0
	if rest, words := strings.CutSuffix(digits, "w"); words {
		digits, scale = rest, 8
	}
	digits = strings.TrimSuffix(digits, "b")
	if i := strings.IndexAny(digits, "kmgtp"); i >= 0 && i == len(digits)-1 {
		digits, scale = digits[:i], math.Ldexp(scale, 10*(1+strings.IndexByte("kmgtp", digits[i])))
	}
	n, err := strconv.ParseUint(digits, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%q is no size; write it as 20gb", text.Cut(value, 40))
	}
	return int64(min(math.Ceil(float64(n)*scale/(1<<20)), 1<<50)), nil
}

// ValueOf finds name=value among fields. Resource names ignore letter case.
func ValueOf(fields []string, name string) string {
	for _, field := range fields {
		if key, value, ok := strings.Cut(field, "="); ok && strings.EqualFold(key, name) {
			return strings.Trim(value, `"'`)
		}
	}
	return ""
}

// Split cuts s at each separator outside quotes. A bracket that opens a part protects it too.
func Split(s string, separator byte) []string {
	var parts []string
	var quote byte
	start, bracketed := 0, false
	for i := range len(s) {
		switch c := s[i]; {
		case quote != 0:
			if c == quote {
				quote = 0
			}
		case c == '"' || c == '\'':
			quote = c
		case c == '(' && i == start:
			bracketed = true
		case c == ')':
			bracketed = false
		case c == separator && !bracketed:
			parts, start = append(parts, s[start:i]), i+1
		}
	}
	return append(parts, s[start:])
}
