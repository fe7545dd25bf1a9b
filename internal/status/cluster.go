package status

import (
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

// Cluster is what a scheduler knows of every host's GPUs. Its JSON is what
// `gpulease status --cluster --json` prints.
type Cluster struct {
	Hosts   []Host   `json:"hosts"`
	Waiting []Waiter `json:"waiting"`
}

// Host is one execution host, from the digest that it published.
type Host struct {
	Name string `json:"host"`
	// Problem says why the host offers no GPUs: it is down, silent, or cannot probe.
	Problem string  `json:"problem,omitempty"`
	GPUs    []Brief `json:"gpus"`
	// Reported is when the host made its report, where that is known.
	Reported time.Time `json:"reported,omitzero"`
	// Omitted counts the devices that did not fit into the digest.
	Omitted int `json:"omitted,omitempty"`
	// LastOrder is the latest order from a manager host that this one has dealt with.
	LastOrder ledger.OrderResult `json:"-"`
}

// Brief is one device of a digest.
type Brief struct {
	Label  string    `json:"label"`
	State  gpu.State `json:"state"`
	Model  string    `json:"model"`
	Job    string    `json:"job"`
	User   string    `json:"user"`
	Reason string    `json:"reason"`
	// Excluded is set for a device that is no part of the pool.
	Excluded bool `json:"excluded"`
	Shared   bool `json:"shared"`
	// Holders has the first, whom Job and User name, and all others.
	Holders []BriefHolder `json:"holders"`

	// Fault is set for a device that is out of service, even while a job still holds it.
	Fault bool `json:"fault"`
	// These are nil where they are unknown. MemoryTotalMiB is the size under which the device is sold.
	MemoryTotalMiB *int64 `json:"memory_total_mib"`
	MemoryUsedMiB  *int64 `json:"memory_used_mib"`
	Utilization    *int   `json:"utilization_percent"`
	IdleSeconds    *int64 `json:"idle_seconds"`
}

// BriefHolder is one holder of a device in a digest.
type BriefHolder struct {
	Job       string    `json:"job"`
	User      string    `json:"user"`
	MemoryMiB *int64    `json:"memory_mib"` // nil for the whole device
	Since     time.Time `json:"since,omitzero"`
}
