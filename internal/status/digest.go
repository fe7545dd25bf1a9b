package status

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// A digest is a host's report as one word that a scheduler can carry in a string resource:
//
//	v1/0~leased~T10~12.1~alice/1~free/2~busy~~~~used+from+outside
//
// Each device is label~state~model~job~user~reason,
// then ~x for an excluded one or ~s for one that is set aside for shares, then ~MIB for a share. Empty fields are dropped
// from the end, and the model where it repeats the one before. "/~job~user~MIB" is a further holder. "/more~N" counts devices left out,
// and "v1/problem~TEXT" stands for a host that cannot tell.
const (
	digestVersion = "v1"
	// DigestLimit keeps below the 1,000 bytes that Grid Engine 8.1.9 allows a load value.
	DigestLimit = 950
)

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

func newBriefHolder(job, user, mib string) BriefHolder {
	h := BriefHolder{Job: job, User: user}
	if n, err := strconv.ParseInt(mib, 10, 64); err == nil {
		h.MemoryMiB = &n
	}
	return h
}

func (h BriefHolder) size() string {
	if h.MemoryMiB == nil {
		return ""
	}
	return "a share of " + gpu.Size(*h.MemoryMiB)
}

func (s Share) mebibytes() string {
	if s.MemoryMiB == nil {
		return ""
	}
	return strconv.FormatInt(*s.MemoryMiB, 10)
}

func entry(fields ...string) string {
	for i, field := range fields {
		fields[i] = strings.ReplaceAll(url.QueryEscape(field), "~", "%7E")
	}
	return "/" + strings.TrimRight(strings.Join(fields, "~"), "~")
}

// ProblemDigest stands for a host that cannot tell the state of its GPUs.
func ProblemDigest(problem string) string {
	for limit := 400; ; limit /= 2 {
		if digest := digestVersion + entry("problem", text.Cut(problem, limit)); len(digest) <= DigestLimit {
			return digest
		}
	}
}

// Digest shortens the reasons, then leaves out the last devices, until the report fits.
func (r Report) Digest() string {
	for _, limit := range []int{160, 60, 20} {
		if digest := r.digest(len(r.GPUs), limit); len(digest) <= DigestLimit {
			return digest
		}
	}
	for count := len(r.GPUs); ; count-- {
		if digest := r.digest(count, 0); len(digest) <= DigestLimit {
			return digest
		}
	}
}

func (r Report) digest(count, reasonLimit int) string {
	digest, previous := digestVersion, ""
	for _, g := range r.GPUs[:count] {
		model := cmp.Or(gpu.Device{Name: g.Name}.Model(), "unknown")
		if model == previous {
			model = ""
		}
		previous = cmp.Or(model, previous)
		digest += entry(g.Label, string(g.State), model, g.Job, g.User, text.Cut(g.remark(), reasonLimit),
			map[bool]string{true: "x"}[g.Excluded]+map[bool]string{true: "s"}[g.Shared], append(g.Holders, Share{})[0].mebibytes())
		for _, other := range g.Holders[min(1, len(g.Holders)):] {
			digest += entry("", other.Job, other.User, other.mebibytes())
		}
	}
	if count < len(r.GPUs) {
		digest += entry("more", strconv.Itoa(len(r.GPUs)-count))
	}
	return digest
}

// remark is the reason, unless it only repeats who the holder is.
func (g GPU) remark() string {
	if g.plain {
		return ""
	}
	return g.Reason
}

// ParseDigest reads what a host published. What it cannot read becomes the host's Problem.
func ParseDigest(name, digest string) Host {
	host := Host{Name: name, GPUs: []Brief{}}
	entries := strings.Split(digest, "/")
	if entries[0] != digestVersion || len(digest) > DigestLimit {
		host.Problem = fmt.Sprintf("its report %q is not understood; install the same gpulease everywhere", text.Cut(digest, 20))
		return host
	}
	model := ""
	for _, e := range entries[1:] {
		var f [8]string
		for i, field := range strings.SplitN(e, "~", len(f)) {
			f[i], _ = url.QueryUnescape(field)
		}
		switch f[0] {
		case "problem":
			host.Problem = f[1]
		case "more":
			host.Omitted, _ = strconv.Atoi(f[1])
		case "":
			if last := len(host.GPUs) - 1; last >= 0 {
				host.GPUs[last].Holders = append(host.GPUs[last].Holders, newBriefHolder(f[1], f[2], f[3]))
			}
		default:
			holders := []BriefHolder{}
			if f[4] != "" {
				holders = append(holders, newBriefHolder(f[3], f[4], f[7]))
			}
			model = cmp.Or(f[2], model)
			host.GPUs = append(host.GPUs, Brief{
				Label: f[0], State: gpu.State(f[1]), Model: model, Job: f[3], User: f[4], Reason: f[5],
				Excluded: f[6] == "x", Shared: f[6] == "s", Holders: holders,
			})
		}
	}
	return host
}
