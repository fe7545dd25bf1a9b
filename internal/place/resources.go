package place

import "fmt"

// Resources names what gpulease defines in a scheduler. Its value is the consumable's name.
type Resources string

// Count is the number of GPUs.
func (r Resources) Count() string { return string(r) }

// Memory is the size of a GPU.
func (r Resources) Memory() string { return string(r) + "_mem" }

// Model is the kind of a GPU.
func (r Resources) Model() string { return string(r) + "_type" }

// Capability is the compute capability.
func (r Resources) Capability() string { return string(r) + "_cc" }

// State holds a host's report.
func (r Resources) State() string { return string(r) + "_state" }

// Orders holds the drains and resumes that wait for a host.
func (r Resources) Orders() string { return string(r) + "_orders" }

// Kinds names what a host has, as Stocks.
func (r Resources) Kinds() string { return string(r) + "_kinds" }

// Share names the memory for shares.
func (r Resources) Share() string { return string(r) + "_share" }

// Counter returns the counter that a resource is, or nothing.
func (r Resources) Counter(name string) Counter { return ParseCounter(string(r), name) }

// Asking writes a request as a job's resources, each as NAME=VALUE. mebibyte is the scheduler's unit for that.
func (r Resources) Asking(request Request, mebibyte string) []string {
	all := []string{fmt.Sprintf("%s=%d", r.Count(), request.Count)}
	if request.ShareMiB > 0 {
		all = []string{fmt.Sprintf("%s=%d%s", r.Share(), request.ShareMiB, mebibyte)}
	} else if request.Whole {
		all = append(all, fmt.Sprintf("%s=%d", Whole.Name(r.Count()), request.Count))
	}
	if mib := max(request.MinMemoryMiB, request.MinFreeMemoryMiB); mib > 0 {
		all = append(all, fmt.Sprintf("%s=%d%s", r.Memory(), mib, mebibyte))
	}
	if request.Model != "" {
		all = append(all, r.Model()+"="+request.Model)
	}
	if request.MinCapability > 0 {
		all = append(all, fmt.Sprintf("%s=%g", r.Capability(), request.MinCapability))
	}
	return all
}
