package amdtest

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Runtime is a way for a program to reach the GPUs.
type Runtime string

// The runtimes. Each of the last two is a layer on the first.
const (
	OpenMP Runtime = "OpenMP"
	HIP    Runtime = "HIP"
	OpenCL Runtime = "OpenCL"
)

// Sees models ROCm's filters. It takes the GPUs whose render nodes a program can open, in the compute driver's order,
// and returns those that the runtime shows. It shares no code with the product.
func (r Runtime) Sees(openable []GPU, environ []string) []GPU {
	variables := map[string]string{}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		variables[name] = value
	}
	left := openable
	if list, set := variables["ROCR_VISIBLE_DEVICES"]; set {
		left = filter(left, list, true)
	}
	// The first that is set counts, even if it is empty.
	for _, name := range map[Runtime][]string{HIP: {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}, OpenCL: {"GPU_DEVICE_ORDINAL"}}[r] {
		if list, set := variables[name]; set {
			return filter(left, list, false)
		}
	}
	return left
}

// filter ends at the first entry that is bad or repeated. ROCr takes a UUID that matches twice for bad, and the layers above take the first.
func filter(gpus []GPU, list string, isROCr bool) (left []GPU) {
	for entry := range strings.SplitSeq(list, ",") {
		var found []GPU
		for i, g := range gpus {
			if entry == strconv.Itoa(i) || g.UniqueID != 0 && entry == fmt.Sprintf("GPU-%016x", g.UniqueID) {
				found = append(found, g)
			}
		}
		if len(found) == 0 || isROCr && len(found) > 1 || slices.Contains(left, found[0]) {
			break
		}
		left = append(left, found[0])
	}
	return left
}
