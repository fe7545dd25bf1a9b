// Nvmlprobe prints the host's GPUs as JSON, or sets the compute mode or a memory limit of one.
//
// It is the only program that loads NVML, which cannot be linked statically and can hang or
// kill its caller. It ends with 0, with 3 where no driver is installed or loaded, and with 1
// after any other failure.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const noDriverStatus = 3

func main() {
	err := run(os.Args[1:], os.Stdout)
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.Is(err, errNoDriver) {
		os.Exit(noDriverStatus)
	}
	os.Exit(1)
}

func run(args []string, stdout io.Writer) error {
	flags := flag.NewFlagSet("nvmlprobe", flag.ContinueOnError)
	library := flags.String("library", "", "load NVML from this `path`")
	energy := flags.Bool("energy", false, "also read the energy counter")
	full := flags.Bool("full", false, "also read the energy counter and the driver's version")
	id := flags.String("gpu", "", "the UUID or bus `id` of the GPU for --compute-mode or --cgroup")
	mode := flags.String("compute-mode", "", "set this `mode`: default, exclusive_process or prohibited")
	cgroup := flags.String("cgroup", "", "limit the GPU memory of the cgroup at this `path`")
	limit := flags.Uint64("limit-mib", 0, "the limit for --cgroup")
	version := flags.Bool("version", false, "print the version")
	switch err := flags.Parse(args); {
	case err != nil:
		return err
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see nvmlprobe --help", flags.Arg(0))
	case (*id == "") != (*mode == "" && *cgroup == ""):
		return errors.New("--gpu and --compute-mode go together, as do --gpu and --cgroup")
	case (*cgroup == "") != (*limit == 0):
		return errors.New("--cgroup and --limit-mib go together")
	case *version:
		_, err = fmt.Fprintln(stdout, install.Version)
		return err
	}
	d, err := load(*library)
	if err != nil {
		return err
	}
	if *mode != "" {
		return d.setComputeMode(*id, gpu.ComputeMode(*mode))
	}
	if *cgroup != "" {
		return d.limitMemory(*id, *cgroup, *limit<<20)
	}
	inventory, err := d.inventory(*energy || *full, *full)
	if err != nil {
		return err
	}
	encoder := json.NewEncoder(stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(inventory)
}
