package pbs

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

// countLimit is more GPUs than any host has, and keeps sums from overflowing.
const countLimit = 1 << 16

// booking is where the scheduler has put a job's chunks. The three lists run in step:
//
//	vnodes  (node1[cpu]:ncpus=6+node1[gpu]:gpu=1)+(node2:ncpus=1:gpu=2)
//	hosts   node1:15002/0*6+node2:15002/0
//	chunks  1:ncpus=6:gpu=1:gpu_type=A100*+1:ncpus=1:gpu=2
type booking struct{ vnodes, hosts, chunks string }

// share returns what is booked on this host, and how many GPUs on others.
// names is nil on the job's first host, and else lists the names of this host and its vnodes.
func (b booking) share(r resources, names []string) (request place.Request, elsewhere int, err error) {
	chunks, hosts := split(b.vnodes, '+'), split(b.hosts, '+')
	if b.vnodes == "" || len(chunks) != len(hosts) {
		return request, 0, fmt.Errorf("its exec_vnode %q does not match its hosts %q", text.Cut(b.vnodes, 80), text.Cut(b.hosts, 80))
	}
	wishes, found := wishesOf(b.chunks, len(chunks)), false
	for i, chunk := range chunks {
		local := hostOf(hosts[i]) == hostOf(hosts[0]) && names == nil || slices.Contains(names, install.ShortHost(hostOf(hosts[i])))
		count := 0
		for _, part := range split(strings.Trim(chunk, "()"), '+') {
			fields := split(part, ':')
			local = local || slices.Contains(names, fields[0])
			n, err := parseCount(valueOf(fields, r.count()))
			if err != nil {
				return request, 0, err
			}
			count = min(count+n, countLimit)
		}
		if !local {
			elsewhere = min(elsewhere+count, countLimit)
			continue
		}
		found, request.Count = true, min(request.Count+count, countLimit)
		if count > 0 {
			if err := narrow(&request, r, wishes[i]); err != nil {
				return request, 0, err
			}
		}
	}
	if !found {
		return request, 0, fmt.Errorf("this host is not among its hosts %q; set PBS_MOM_NODE_NAME in pbs.conf to the name that the server uses", text.Cut(b.hosts, 80))
	}
	return request, elsewhere, nil
}

func hostOf(entry string) string {
	host, _, _ := strings.Cut(entry, "/")
	host, _, _ = strings.Cut(host, ":")
	return host
}

// wishesOf lists the fields of each of n chunks: "2:gpu=1" stands for two.
func wishesOf(selection string, n int) [][]string {
	wishes := make([][]string, 0, n)
	for _, chunk := range split(selection, '+') {
		fields := split(chunk, ':')
		times, err := strconv.Atoi(fields[0])
		if err != nil {
			times = 1
		}
		for range min(times, n-len(wishes)) {
			wishes = append(wishes, fields)
		}
	}
	return wishes[:n]
}

// narrow adds a chunk's wishes. A host's GPUs are chosen together, so each meets them all.
func narrow(request *place.Request, r resources, fields []string) error {
	if value := valueOf(fields, r.memory()); value != "" {
		mib, err := parseSize(value)
		if err != nil {
			return fmt.Errorf("%s: %w", r.memory(), err)
		}
		request.MinMemoryMiB = max(request.MinMemoryMiB, mib)
	}
	if value := valueOf(fields, r.capability()); value != "" {
		capability, err := strconv.ParseFloat(value, 64)
		if err != nil || math.IsNaN(capability) {
			return fmt.Errorf("%s=%s is no compute capability; write it as 7.5", r.capability(), text.Cut(value, 40))
		}
		request.MinCapability = max(request.MinCapability, capability)
	}
	if model := valueOf(fields, r.model()); model != "" {
		if request.Model != "" && request.Model != model {
			return fmt.Errorf("it asks for two values of %s on one host; add -l place=scatter", r.model())
		}
		request.Model = model
	}
	return nil
}

// parseCount takes a negative amount, which PBS accepts and runs, for none.
func parseCount(value string) (int, error) {
	if value == "" {
		return 0, nil
	}
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return 0, fmt.Errorf("%q is no number of GPUs; define the resource with type=long", text.Cut(value, 40))
	}
	return int(min(max(n, 0), countLimit)), nil
}

// parseSize reads PBS's sizes, such as 20gb or 512kw, as whole MiB rounded up.
func parseSize(value string) (int64, error) {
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

// valueOf finds name=value among fields. Resource names ignore letter case.
func valueOf(fields []string, name string) string {
	for _, field := range fields {
		if key, value, ok := strings.Cut(field, "="); ok && strings.EqualFold(key, name) {
			return strings.Trim(value, `"'`)
		}
	}
	return ""
}

// split cuts s at each separator outside quotes. A bracket that opens a part protects it too.
func split(s string, separator byte) []string {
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
