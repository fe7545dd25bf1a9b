package ledger

import (
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// containerPrefixes turn a variable into its copy for Apptainer and Singularity, which survives --cleanenv.
func containerPrefixes() []string { return []string{"APPTAINERENV_", "SINGULARITYENV_"} }

// Counting is the numbers of n GPUs, from 0.
func Counting(n int) List {
	numbers := make(List, n)
	for i := range numbers {
		numbers[i] = strconv.Itoa(i)
	}
	return numbers
}

// inner is the value of CUDA_VISIBLE_DEVICES. Behind an outer filter, the host's numbers would name other GPUs, or none.
func (a Assignment) inner() string {
	if a.Filters.UseOuter {
		return Counting(len(a.Visible)).String()
	}
	return a.Visible.String()
}

// addFilters sets or removes the maker's own variables, and their copies for containers.
func (a Assignment) addFilters(v *Variables) {
	withOuter := a.Filters.UseOuter || len(a.Visible) == 0
	for _, filter := range []struct {
		name, value string
		set         bool
	}{
		{a.Filters.Outer, a.Visible.String(), withOuter}, {a.Filters.Override, a.inner(), withOuter}, {a.Filters.Copy, a.inner(), true},
	} {
		if filter.name == "" {
			continue
		}
		for _, prefix := range append(containerPrefixes(), "") {
			if filter.set {
				v.Set = append(v.Set, prefix+filter.name+"="+filter.value)
			} else {
				v.Remove = append(v.Remove, prefix+filter.name)
			}
		}
	}
}

// FilterNames lists the variables with which a user can narrow the choice of GPUs.
func FilterNames(f gpu.Filters) []string {
	return slices.DeleteFunc([]string{f.Outer, f.Override, VisibleVariable}, func(name string) bool { return name == "" })
}

// Restriction is what the filters of an environment leave of a host's GPUs.
type Restriction struct {
	// Settings has the variables in force, as NAME=value. Without any, every GPU is visible.
	Settings []string
	// Names lists the GPUs that are left, by UUID or by the runtime's number.
	Names List
}

// ReadFilters applies an environment's filters as the maker's runtime does.
func ReadFilters(f gpu.Filters, environ []string) (r Restriction) {
	read := func(name string) (List, bool) {
		value, set := proc.Lookup(environ, name)
		if name == "" || !set {
			return nil, false
		}
		r.Settings = append(r.Settings, name+"="+value)
		return splitVisible(value), true
	}
	outer, hasOuter := read(f.Outer)
	inner, hasInner := read(f.Override)
	if !hasInner {
		inner, hasInner = read(VisibleVariable)
	}
	switch {
	case !hasOuter:
		r.Names = inner
	case !hasInner:
		r.Names = outer
	default:
		r.Names = pick(outer, inner)
	}
	return r
}

// pick takes from outer what inner names by place or by UUID, up to the first entry that names nothing.
func pick(outer, inner List) (names List) {
	for _, name := range inner {
		i, err := strconv.Atoi(name)
		if err != nil {
			i = slices.Index(outer, name)
		}
		if i < 0 || i >= len(outer) {
			break
		}
		names = append(names, outer[i])
	}
	return names
}

// splitVisible reads a list as the runtimes do, up to the first entry that names no device.
func splitVisible(list string) (names List) {
	for _, name := range ParseList(list) {
		kind, _, _ := strings.Cut(strings.ToUpper(name), "-")
		if kind != "GPU" && kind != "MIG" && strings.Trim(name, "0123456789") != "" || slices.Contains(names, name) {
			break
		}
		names = append(names, name)
	}
	return names
}
