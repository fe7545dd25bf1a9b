// Command loadsensor reports a host's GPUs to Grid Engine, and reclaims the leases of dead jobs.
// The execd runs it as root.
package main

import (
	"context"
	"fmt"
	"os"

	sgesensor "github.com/gpulease/gpulease/internal/sge/sensor"
)

func main() {
	if err := sgesensor.Run(context.Background(), os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "loadsensor:", err)
		os.Exit(1)
	}
}
