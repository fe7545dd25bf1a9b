// Command loadsensor reports a host's GPUs to Grid Engine, and reclaims the leases of dead jobs.
// The execd runs it as root. With an option, it is the child in which any program reads AMD GPUs.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/gpulease/gpulease/internal/probe/amd"
	sgesensor "github.com/gpulease/gpulease/internal/sge/sensor"
)

func main() {
	if len(os.Args) > 1 && os.Args[1] == amd.Option {
		os.Exit(amd.Print(os.Args[2:], os.Stdout, os.Stderr))
	}
	if err := sgesensor.Run(context.Background(), os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "loadsensor:", err)
		os.Exit(1)
	}
}
