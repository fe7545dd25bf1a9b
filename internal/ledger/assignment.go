package ledger

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// The variables that gpulease itself reads back.
const (
	VisibleVariable = "CUDA_VISIBLE_DEVICES"
	// KeyVariable holds Owner.Key. It is set in every job that a hook has seen, with GPUs or not.
	KeyVariable = "GPULEASE_LEASE"

	labelsVariable  = "GPULEASE_GPUS"
	idsVariable     = "GPULEASE_UUIDS"
	cpusVariable    = "GPULEASE_CPUS"
	nodesVariable   = "GPULEASE_DEVICES"
	runtimeVariable = "NVIDIA_VISIBLE_DEVICES"
	// grantedVariable keeps Assignment.Visible, since a script may change VisibleVariable.
	grantedVariable = "GPULEASE_VISIBLE"
)

// List is a list of names. As text, in variables and in the ledger, it has commas between them.
type List []string

// ParseList takes commas and spaces between the names.
func ParseList(text string) List {
	return slices.Collect(strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }))
}

func (l List) String() string { return strings.Join(l, ",") }

// MarshalText implements encoding.TextMarshaler.
func (l List) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *List) UnmarshalText(text []byte) error {
	*l = ParseList(string(text))
	return nil
}

// Assignment is a choice of GPUs in the forms that programs read. The lists run in step.
type Assignment struct {
	Visible List   `json:"visible,omitempty"` // what the maker's runtime is told
	Labels  List   `json:"labels,omitempty"`
	IDs     List   `json:"ids,omitempty"`
	Runtime List   `json:"runtime,omitempty"` // names that are right outside a job's cgroup too; NVIDIA's container runtime is told them
	CPUs    string `json:"cpus,omitempty"`
	// UUIDs is set where they differ from IDs, and Nodes where containers need the paths of the device nodes.
	UUIDs   List        `json:"uuids,omitempty"`
	Nodes   List        `json:"nodes,omitempty"`
	Filters gpu.Filters `json:"filters,omitzero"`
	// Alias is a scheduler's customary second name for CUDA_VISIBLE_DEVICES.
	Alias string `json:"alias,omitempty"`
	// Nice is the nice value for a job without GPUs.
	Nice int `json:"nice,omitempty"`
	// Share is zero for whole units. For a share, CardMiB is the unit's size, and Limited is set if the driver enforces it.
	Share   gpu.Share `json:"share,omitzero"`
	CardMiB int64     `json:"card_mib,omitempty"`
	Limited bool      `json:"limited,omitempty"`
}

// One is the assignment of the ith GPU alone. A list that is too short, as from edited variables, becomes empty.
func (a Assignment) One(i int) Assignment {
	for _, list := range []*List{&a.Visible, &a.Labels, &a.IDs, &a.Runtime, &a.UUIDs, &a.Nodes} {
		*list = (*list)[min(i, len(*list)):min(i+1, len(*list))]
	}
	return a
}

// Names gives each GPU's UUID, or its identity where it has none.
func (a Assignment) Names() List {
	if len(a.UUIDs) > 0 {
		return a.UUIDs
	}
	return a.IDs
}

// ContainerNames is what a container runtime can be told. Numbers would not do, since each runtime counts in its own way.
func (a Assignment) ContainerNames() List {
	if len(a.Nodes) > 0 {
		return a.Names()
	}
	return a.Runtime
}

// Inherited reads back the assignment that a hook or a qwrap has exported.
func Inherited(environ []string) Assignment {
	get := func(name string) string { return proc.Getenv(environ, name) }
	cardMiB, _ := strconv.ParseInt(get(cardVariable), 10, 64)
	return Assignment{
		Share: gpu.ParseShare(get(shareVariable)), CardMiB: cardMiB,
		// An earlier release has no grantedVariable, but always a copy for Apptainer.
		Visible: ParseList(cmp.Or(get(grantedVariable), get("APPTAINERENV_"+VisibleVariable))),
		Labels:  ParseList(get(labelsVariable)), IDs: ParseList(get(idsVariable)),
		Runtime: ParseList(get(runtimeVariable)), CPUs: get(cpusVariable), Nodes: ParseList(get(nodesVariable)),
	}
}

// Variables is a change to an environment. Each variable is either set, even to nothing,
// or removed, so that no value survives from the shell that submitted the job.
type Variables struct {
	Set    []string // NAME=value
	Remove []string
	// Defaults are set only where the user has not. For turns them into the other two.
	Defaults []string
}

// Apply leaves one entry for each variable that it sets, since programs differ in which of two they read.
func (v Variables) Apply(environ []string) []string {
	v = v.For(environ)
	kept := slices.DeleteFunc(slices.Clone(environ), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		_, set := proc.Lookup(v.Set, name)
		return set || slices.Contains(v.Remove, name)
	})
	return append(kept, v.Set...)
}

// Variables is what a command's environment gets, with more entries of the caller's.
func (a Assignment) Variables(tree install.Tree, more ...string) Variables {
	visible, forNVIDIA := a.inner(), a.Runtime.String()
	if len(a.Nodes) > 0 { // another maker's
		forNVIDIA = ""
	}
	v := Variables{Set: []string{
		labelsVariable + "=" + a.Labels.String(),
		idsVariable + "=" + a.Names().String(),
		cpusVariable + "=" + a.CPUs,
		runtimeVariable + "=" + cmp.Or(forNVIDIA, "void"), // "none" would still need the driver's files
		VisibleVariable + "=" + visible,
		grantedVariable + "=" + a.Visible.String(),
		"CUDA_DEVICE_ORDER=PCI_BUS_ID",
	}}
	envFile := tree.Share("apptainer.env")
	_, noFile := os.Stat(envFile) // qwrap may have been copied alone
	for _, runtime := range []string{"APPTAINER", "SINGULARITY"} {
		v.Set = append(v.Set, runtime+"ENV_CUDA_DEVICE_ORDER=PCI_BUS_ID")
		// A copy survives --cleanenv, but would override a job's choice of one GPU for each worker.
		if len(a.Visible) > 1 && noFile == nil && !a.Filters.UseOuter {
			v.Set = append(v.Set, runtime+"_ENV_FILE="+envFile)
			v.Remove = append(v.Remove, runtime+"ENV_"+VisibleVariable)
		} else {
			v.Set = append(v.Set, runtime+"ENV_"+VisibleVariable+"="+visible)
		}
	}
	if a.Alias != "" {
		v.Set = append(v.Set, a.Alias+"="+visible)
	}
	if len(a.Nodes) > 0 {
		v.Set = append(v.Set, nodesVariable+"="+a.Nodes.String())
	} else {
		v.Remove = append(v.Remove, nodesVariable)
	}
	a.addFilters(&v)
	a.addShare(&v)
	v.Set = append(v.Set, more...)
	return v
}

// Variables is what a job's environment gets, with more entries of the caller's.
func (l Lease) Variables(tree install.Tree, more ...string) Variables {
	return l.Assignment.Variables(tree, append(more, KeyVariable+"="+l.Key(), "GPULEASE_NICE="+strconv.Itoa(l.Assignment.Nice))...)
}

// For returns the lease with the assignment that is right for a process. Indices that
// count from 0 are right only inside the job's cgroup: outside, 0 may be another job's GPU.
func (l Lease) For(pid int) Lease {
	if len(l.Cgroups) > 0 && !slices.ContainsFunc(l.Cgroups, func(g Cgroup) bool { return proc.InCgroup(pid, filepath.Base(g.Path)) }) {
		l.Assignment.Visible = l.Assignment.Runtime
	}
	return l
}
