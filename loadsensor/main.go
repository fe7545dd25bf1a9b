// Command loadsensor reports a host's GPUs to Grid Engine, and reclaims the leases of dead jobs.
// The execd runs it as root.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/gpulease/gpulease/internal/sge"
)

func main() {
	if err := sge.Sensor(context.Background(), os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "loadsensor:", err)
		os.Exit(1)
	}
}
