package gpu

import "cmp"

// Vendor is all that differs between makers, beside the probe itself. The probe supplies it.
type Vendor struct {
	Title   string // "NVIDIA"
	Filters Filters
	Nodes   Nodes
	// ComputeModes is set where a card can be put into exclusive mode, and Toolkit where programs use the CUDA toolkit.
	ComputeModes, Toolkit bool
	Advice                Advice
}

// Filters names the variables, beside CUDA_VISIBLE_DEVICES, that tell a maker's runtime which GPUs to use.
// The zero value is CUDA's. A lease keeps a copy, so that its variables need no probe.
type Filters struct {
	// Outer is applied first. The others then count from 0 what it has left.
	Outer string `json:"outer,omitempty"`
	// UseOuter says that Outer names a job's GPUs. Otherwise it is removed, since an empty one would hide them all.
	UseOuter bool `json:"use_outer,omitempty"`
	// Override takes the place of CUDA_VISIBLE_DEVICES wherever it is set. It is set only beside Outer.
	Override string `json:"override,omitempty"`
	// Copy is read by other runtimes, and gets the value of CUDA_VISIBLE_DEVICES.
	Copy string `json:"copy,omitempty"`
}

// Nodes describes a maker's device nodes.
type Nodes struct {
	// A GPU's node is the character device Major:N, at /dev/PREFIXN.
	Major  int
	Prefix string
	// ForContainers is set where a container gets a GPU by its node alone.
	ForContainers bool
	// Shared lists the nodes that belong to no one GPU.
	Shared []SharedNode
}

// SharedNode is a file in /dev that every program needs.
type SharedNode struct {
	Name string
	// OnDemand explains a node that programs can sometimes create, and Fix says how to create it beforehand.
	OnDemand, Fix string
}

// Advice is what doctor tells an administrator to do.
type Advice struct {
	NoGPU, Failed, Slow, Hung string
	MissingNode               string
	ClosedNode                string // PATH stands for the node
}

// VendorName is the maker in lower case, as `status --json` prints it.
func (d Device) VendorName() string { return cmp.Or(d.Vendor, "nvidia") }
