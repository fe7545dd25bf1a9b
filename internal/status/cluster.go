package status

import "time"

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
}
