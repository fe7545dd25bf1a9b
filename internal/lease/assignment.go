package lease

import (
	"cmp"
	"strconv"
)

// The variables that gpulease itself reads back.
const (
	VisibleVariable = "CUDA_VISIBLE_DEVICES"
	LabelsVariable  = "GPULEASE_GPUS"
	IDsVariable     = "GPULEASE_UUIDS"
	// KeyVariable holds Owner.Key. It is set in every job that a hook has seen, with GPUs or not.
	KeyVariable = "GPULEASE_LEASE"
)

// Assignment is a choice of GPUs in the forms that programs read. Lists are joined by commas.
type Assignment struct {
	Visible string `json:"visible,omitempty"` // what CUDA is told
	Labels  string `json:"labels,omitempty"`
	IDs     string `json:"ids,omitempty"`
	Runtime string `json:"runtime,omitempty"` // what NVIDIA's container runtime is told
	CPUs    string `json:"cpus,omitempty"`
	// Alias is a scheduler's customary second name for CUDA_VISIBLE_DEVICES.
	Alias string `json:"alias,omitempty"`
	// Nice is the nice value for a job without GPUs.
	Nice int `json:"nice,omitempty"`
}

// Variables lists NAME=value entries. All are set even when empty, so that no value
// survives from the shell that submitted the job.
func (a Assignment) Variables() []string {
	vars := []string{
		LabelsVariable + "=" + a.Labels,
		IDsVariable + "=" + a.IDs,
		"GPULEASE_CPUS=" + a.CPUs,
		"NVIDIA_VISIBLE_DEVICES=" + cmp.Or(a.Runtime, "none"),
	}
	for _, prefix := range []string{"", "APPTAINERENV_", "SINGULARITYENV_"} {
		vars = append(vars, prefix+VisibleVariable+"="+a.Visible, prefix+"CUDA_DEVICE_ORDER=PCI_BUS_ID")
	}
	if a.Alias != "" {
		vars = append(vars, a.Alias+"="+a.Visible)
	}
	return vars
}

// Variables lists what a job's environment gets.
func (l Lease) Variables() []string {
	return append(l.Assignment.Variables(), KeyVariable+"="+l.Key(), "GPULEASE_NICE="+strconv.Itoa(l.Assignment.Nice))
}
