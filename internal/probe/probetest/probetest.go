// Package probetest builds a fake libnvidia-ml.so.1, for tests of the real nvmlprobe, and
// replays recordings of nvidia-smi.
//
// Each process that loads the library reads the file nvml.state beside it: lines of a key and a value.
// These describe the host:
//
//	driver 580.1
//	hang FUNCTION        this C function never returns: hang nvmlInit_v2
//	slow MILLISECONDS    nvmlInit_v2 takes this long
//	fabric_version 2     the newest form of the fabric query that the driver knows
//	crash FUNCTION       it raises SIGSEGV
//	fail FUNCTION CODE   it returns this nvmlReturn_t; after a gpu line, for that device only
//	trace                append the name of each function called to the file nvml.calls
//
// "gpu UUID" starts a card, and "slice UUID" a MIG slice of the last card. A card alone is a
// healthy, idle one of 4096 MiB, the first at 0000:01:00.0 with minor 0, the next at
// 0000:02:00.0 with minor 1. These lines change the last card or slice:
//
//	name Tesla T4        bus 0000:3b:00.0     minor 3          capability 86
//	total MIB            used MIB             reserved MIB     utilization 40
//	energy MILLIJOULES   display 1            persistence 1    mode 0|2|3 (default, prohibited, exclusive)
//	ecc COUNT            remap_pending 1      remap_failed 1   retire_pending 1
//	recovery ACTION      mig 1                nvlink BUS_ID|switch (one link a line)
//	compute PID MIB NAME graphics PID MIB NAME  mps PID MIB NAME (a client of MPS)
//	fabric_state 3       fabric_status CODE   fabric_mask BITS fabric_summary 2 (as in nvml.h)
//	addressing 2         instance 5 (a slice's GPU instance)
//	limit_error BYTES    a cgroup's memory limit is read back wrong
//	lost                 the card keeps its address, and every other call says that it is lost
//	gone                 the card is counted, but has no handle
//
// A compute mode that was set outlives the process, and overrides the state file.
package probetest

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/run"
)

//go:embed testdata/nvml.c
var source []byte

// Library is the path of a fake, as [probe] nvml takes it.
type Library string

// Build compiles a fake with no GPUs into dir, without the C functions named. It is compiled
// against go-nvml's nvml.h, so the working directory must be inside this module.
func Build(dir string, without ...string) (Library, error) {
	module, err := tool("go", nil, "list", "-m", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml")
	if err != nil {
		return "", err
	}
	library := Library(filepath.Join(dir, "libnvidia-ml.so.1"))
	args := []string{"-shared", "-fPIC", "-Wall", "-I", strings.TrimSpace(module) + "/pkg/nvml", "-o", string(library)}
	for _, name := range without {
		args = append(args, "-D"+name+"=omitted_"+name)
	}
	if _, err := tool("cc", source, append(args, "-x", "c", "-", "-ldl")...); err != nil {
		return "", err
	}
	return library, library.SetState("")
}

// SetState replaces the state file.
func (l Library) SetState(state string) error {
	return files.Replace(l.file("state"), []byte(state+"\n"))
}

// ComputeMode is the mode last set on a card, and empty if none was.
func (l Library) ComputeMode(uuid string) gpu.ComputeMode {
	data, _ := os.ReadFile(l.file("mode." + uuid))
	return map[string]gpu.ComputeMode{"0": gpu.ModeDefault, "2": gpu.ModeProhibited, "3": gpu.ModeExclusive}[string(data)]
}

// Limit is the memory limit last set on a card: the soft and the hard one in bytes, and the cgroup.
func (l Library) Limit(uuid string) string {
	data, _ := os.ReadFile(l.file("limit." + uuid))
	return string(data)
}

// Calls lists the functions called while the state held a trace line.
func (l Library) Calls() []string {
	data, _ := os.ReadFile(l.file("calls"))
	return strings.Fields(string(data))
}

func (l Library) file(name string) string {
	return filepath.Join(filepath.Dir(string(l)), "nvml."+name)
}

func tool(name string, stdin []byte, args ...string) (string, error) {
	out, err := run.Command{Path: name, Args: args, Stdin: stdin, Timeout: 2 * time.Minute}.Output(context.Background())
	if err != nil {
		return "", fmt.Errorf("build the fake NVML: %w", err)
	}
	return string(out), nil
}
