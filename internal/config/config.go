// Package config reads gpulease.toml strictly: what it does not understand is an error
// that names the file, the line and the fix.
package config

import "time"

// Config is the configuration of one host. docs/configuration.md describes each key.
type Config struct {
	Resource Name    `toml:"resource"`
	StateDir Path    `toml:"state_dir"`
	DataDir  Path    `toml:"data_dir"`
	Probe    Probe   `toml:"probe"`
	GPUs     GPUs    `toml:"gpus"`
	Job      Job     `toml:"job"`
	Health   Health  `toml:"health"`
	Confine  Confine `toml:"confine"`
	Usage    Usage   `toml:"usage"`
	Metrics  Metrics `toml:"metrics"`
	SGE      SGE     `toml:"sge"`
	Qwrap    Qwrap   `toml:"qwrap"`
}

// Probe says where the inventory comes from.
type Probe struct {
	Source    Source   `toml:"source"`
	NVML      Path     `toml:"nvml"`
	NvidiaSMI Path     `toml:"nvidia_smi"`
	Simulate  Path     `toml:"simulate"`
	Timeout   Duration `toml:"timeout"`
	Interval  Duration `toml:"interval"`
}

// GPUs says which devices may be given out.
type GPUs struct {
	Exclude     []Selector `toml:"exclude"`
	BusyMemory  Size       `toml:"busy_memory"`
	SharedMPS   bool       `toml:"shared_mps"`
	LegacyLocks Path       `toml:"legacy_locks"`
}

// Job says what a job gets beside its GPUs.
type Job struct {
	Announce      bool `toml:"announce"`
	Summary       bool `toml:"summary"`
	UUIDs         bool `toml:"uuids"`
	CPUNice       Nice `toml:"cpu_nice"`
	ExclusiveMode bool `toml:"exclusive_mode"`
	KillLeftovers bool `toml:"kill_leftovers"`
}

// Health configures the site's test and the memory of faults.
type Health struct {
	Check   Path     `toml:"check"`
	Timeout Duration `toml:"timeout"`
	XidHold Duration `toml:"xid_hold"`
}

// Confine configures device confinement.
type Confine struct {
	Enabled bool `toml:"enabled"`
}

// Usage bounds the usage records.
type Usage struct {
	MaxSize Size `toml:"max_size"`
}

// Metrics names the node_exporter textfile.
type Metrics struct {
	Textfile Path `toml:"textfile"`
}

// SGE holds what only Grid Engine needs.
type SGE struct {
	SlotQueues []string `toml:"slot_queues"`
}

// Qwrap holds a site's rules for qwrap.
type Qwrap struct {
	AllowUnbooked bool `toml:"allow_unbooked"`
}

// Default is the configuration of a host without a file.
func Default() Config {
	return Config{
		Resource: "gpu",
		StateDir: "/run/gpulease",
		DataDir:  "/var/lib/gpulease",
		Probe:    Probe{Source: Auto, Timeout: Duration{20 * time.Second}, Interval: Duration{15 * time.Second}},
		GPUs:     GPUs{BusyMemory: Size{64 << 20}},
		Job:      Job{Announce: true, Summary: true},
		Health:   Health{Timeout: Duration{10 * time.Minute}, XidHold: Duration{24 * time.Hour}},
		Usage:    Usage{MaxSize: Size{64 << 20}},
	}
}
