// Package config reads gpulease.toml strictly: what it does not understand is an error
// that names the file, the line and the fix.
package config

import (
	"path"
	"slices"
	"strings"
	"time"
)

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
	Reserve  Reserve `toml:"reserve"`
	Idle     Idle    `toml:"idle"`
}

// Probe says where the inventory comes from.
type Probe struct {
	Source    Source   `toml:"source"`
	NVML      Path     `toml:"nvml"`
	NvidiaSMI Path     `toml:"nvidia_smi"`
	Simulate  Path     `toml:"simulate"`
	Sysfs     Path     `toml:"sysfs"`
	Timeout   Duration `toml:"timeout"`
	Interval  Duration `toml:"interval"`
}

// GPUs says which devices may be given out.
type GPUs struct {
	Exclude         []Selector `toml:"exclude"`
	Shared          []Selector `toml:"shared"`
	BusyMemory      Size       `toml:"busy_memory"`
	DesktopPrograms []Glob     `toml:"desktop_programs"`
	SharedMPS       bool       `toml:"shared_mps"`
	LegacyLocks     Path       `toml:"legacy_locks"`
}

// Job says what a job gets beside its GPUs.
type Job struct {
	Announce       bool `toml:"announce"`
	Summary        bool `toml:"summary"`
	UUIDs          bool `toml:"uuids"`
	ROCRFilter     bool `toml:"rocr_filter"`
	CPUNice        Nice `toml:"cpu_nice"`
	ExclusiveMode  bool `toml:"exclusive_mode"`
	KillLeftovers  bool `toml:"kill_leftovers"`
	KillOverShare  bool `toml:"kill_over_share"`
	NameConvention bool `toml:"name_convention"`
	NameAfterGPUs  bool `toml:"name_after_gpus"`
}

// Health configures the site's health check, and which Xids withhold a GPU for how long.
type Health struct {
	Check   Path     `toml:"check"`
	Timeout Duration `toml:"timeout"`
	Xids    []uint16 `toml:"xids"`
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
	JSV        bool     `toml:"jsv"`
}

// IsSlotQueue reports whether each slot of a cluster queue is a GPU.
func (s SGE) IsSlotQueue(queue string) bool {
	return slices.ContainsFunc(s.SlotQueues, func(glob string) bool {
		matches, _ := path.Match(glob, queue)
		return matches
	})
}

// Default is the configuration of a host without a file.
func Default() Config {
	return Config{
		Resource: "gpu",
		StateDir: "/run/gpulease",
		DataDir:  "/var/lib/gpulease",
		// Eight cards without persistence mode can need 30 s to start, and a host with MIG takes two calls.
		Probe:  Probe{Source: Auto, Sysfs: "/sys", Timeout: Duration{90 * time.Second}, Interval: Duration{15 * time.Second}},
		GPUs:   GPUs{BusyMemory: Size{64 << 20}, DesktopPrograms: desktopPrograms()},
		Job:    Job{Announce: true, Summary: true, NameConvention: true},
		Health: Health{Timeout: Duration{10 * time.Minute}, Xids: hardwareXids(), XidHold: Duration{24 * time.Hour}},
		SGE:    SGE{JSV: true},
		Usage:  Usage{MaxSize: Size{64 << 20}},
		Qwrap:  Qwrap{AllowShare: true, Order: Fair, MaxGPUs: CountLimit{Set: true}, MaxTime: TimeLimit{Set: true}},
		Reserve: Reserve{
			MaxGPUs: CountLimit{1, true}, MaxTime: TimeLimit{24 * time.Hour, true}, MaxAhead: TimeLimit{14 * 24 * time.Hour, true},
		},
		Idle: Idle{WarnAfter: TimeLimit{Set: true}, EndAfter: TimeLimit{Set: true}},
	}
}

// desktopPrograms are desktops, browsers and remote desktop services, which open compute contexts for video and drawing.
func desktopPrograms() (globs []Glob) {
	const names = `Xorg Xwayland gnome-* mutter* kwin* plasmashell cosmic-* xdg-desktop-portal* nautilus ptyxis snapd-desktop-*
		chrome chromium* firefox* msedge brave opera vivaldi* thunderbird* electron code cursor slack discord zoom teams* spotify
		krdp* xrdp* Xvnc Xdcv dcvagent nx*.bin rustdesk anydesk teamviewer* sunshine parsecd pcoip-*`
	for name := range strings.FieldsSeq(names) {
		globs = append(globs, Glob{name})
	}
	return globs
}

// hardwareXids are the codes for which NVIDIA's Xid catalogue calls for a reset, a reboot or a repair.
func hardwareXids() []uint16 {
	return []uint16{
		46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140,
		142, 143, 144, 145, 146, 147, 148, 149, 150, 151, 155, 156, 158,
	}
}
