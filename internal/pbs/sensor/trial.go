package sensor

import (
	"context"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/rival"
)

// What a host publishes, in place of its report, when set-up tries the hook there. The first two come from hook.py.
const (
	TrialAbsent = "absent" // gpulease is not installed
	TrialBroken = "broken" // it fails
	TrialRival  = "rival/" // followed by the escaped path of a script that chooses GPUs
)

// Trial tells set-up whether this host can run jobs under the hook. It leaves the count alone.
func Trial(ctx context.Context, m *mom.Host) Setting {
	s := Setting{Vnode: m.Vnode, Resource: m.Names.State(), Kind: "string", Value: Round(ctx, m).Digest}
	if rivals := Rivals(m.Conf); len(rivals) > 0 {
		s.Value = TrialRival + url.QueryEscape(rivals[0])
	}
	return s
}

// Rivals lists the scripts that run for this host's jobs, and choose GPUs too.
func Rivals(c client.Conf) (paths []string) {
	for _, pattern := range []string{
		c.MoMHome.Priv("prologue*"), c.MoMHome.Priv("epilogue*"), "/etc/profile.d/*.sh", "/etc/profile.d/*.csh", "/etc/csh/login.d/*",
	} {
		scripts, _ := filepath.Glob(pattern)
		for _, script := range scripts {
			if isOldCopy(script) || mom.IsOurs(script) {
				continue
			}
			for _, source := range rival.ReadSources(script) {
				followsGrant := c.Dialect == client.TORQUE && strings.Contains(source.Code, "PBS_GPUFILE")
				if !followsGrant && rival.ChoosesGPUs(source.Code) {
					paths = append(paths, source.Path)
				}
			}
		}
	}
	return client.SortedSet(paths)
}

// isOldCopy reports a file in mom_priv that the MoM does not run, such as prologue.orig.
func isOldCopy(path string) bool {
	name := filepath.Base(path)
	for _, suffix := range []string{mom.KeptSuffix, mom.SisterSuffix, ".user"} {
		name = strings.TrimSuffix(name, suffix)
	}
	return filepath.Base(filepath.Dir(path)) == "mom_priv" && name != "prologue" && name != "epilogue"
}
