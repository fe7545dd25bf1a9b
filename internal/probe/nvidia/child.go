package nvidia

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// outputLimit is far above the 62 KB that nvidia-smi prints for one card.
const outputLimit = 16 << 20

// Where drivers are found when no package put them in the system's own directories.
const (
	driverPrograms  = "/usr/local/nvidia/bin:/opt/cuda/bin:/usr/local/cuda/bin:/opt/nvidia/bin:/opt/bin:/run/current-system/sw/bin"
	driverLibraries = "/usr/local/nvidia/lib64:/usr/local/nvidia/lib:/opt/cuda/lib64:/opt/nvidia/lib64:/run/opengl-driver/lib"
	systemLibraries = "/usr/lib/x86_64-linux-gnu:/usr/lib/aarch64-linux-gnu:/usr/lib64"
)

// output runs a program that calls the driver, and records it if it cannot be killed.
func (p Prober) output(ctx context.Context, path string, args ...string) ([]byte, error) {
	out, err := run.Command{
		Path: path, Args: args, Env: environment(), Dir: "/", Timeout: p.Config.Timeout.Duration, Limit: outputLimit,
	}.Output(ctx)
	p.stuck().Record(err)
	return out, err
}

func (p Prober) stuck() probe.Stuck {
	return probe.Stuck{StateDir: p.StateDir, Programs: []string{p.Helper, cmp.Or(string(p.Config.NvidiaSMI), "nvidia-smi")}}
}

func (p Prober) refuseBehindStuck() error {
	if pid := p.stuck().Find(); pid != 0 {
		return fmt.Errorf("an earlier probe (pid %d) is stuck in the NVIDIA driver; "+
			"a driver that is only slow needs persistence mode; "+
			"if the probe does not end, read the kernel log, then reset the GPU or reboot", pid)
	}
	return nil
}

// environment is all that a child gets. Ours may be a job's.
func environment() []string {
	// A toolkit's stubs directory holds an NVML that answers nothing.
	dirs := slices.DeleteFunc(callersDirs("LD_LIBRARY_PATH"), func(dir string) bool { return filepath.Base(dir) == "stubs" })
	if len(holdingNVML(systemLibraries)) == 0 {
		dirs = append(dirs, holdingNVML(driverLibraries)...)
	}
	env := []string{"PATH=" + run.SystemPath, "LC_ALL=C"}
	if len(dirs) > 0 {
		env = append(env, "LD_LIBRARY_PATH="+strings.Join(dirs, ":"))
	}
	return env
}

func holdingNVML(dirs string) []string {
	return slices.DeleteFunc(filepath.SplitList(dirs), func(dir string) bool { return !exists(dir + "/libnvidia-ml.so.1") })
}

// callersDirs is the absolute directories in a search path of ours. Root trusts none of them.
func callersDirs(variable string) []string {
	if os.Geteuid() == 0 {
		return nil
	}
	return slices.DeleteFunc(filepath.SplitList(os.Getenv(variable)), func(dir string) bool { return !filepath.IsAbs(dir) })
}

func (p Prober) findSMI() (string, error) {
	if p.Config.NvidiaSMI != "" {
		return string(p.Config.NvidiaSMI), nil
	}
	dirs := append(filepath.SplitList(run.SystemPath+":"+driverPrograms), callersDirs("PATH")...)
	path, err := run.Find("nvidia-smi", dirs...)
	if err != nil {
		return "", fmt.Errorf("%w; if it is installed, set nvidia_smi under [probe]", err)
	}
	return path, nil
}
