// Command prolog leases a starting job its GPUs. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/pbs"
	"github.com/gpulease/gpulease/internal/sge"
)

func main() {
	if pbs.Calls(os.Args) {
		os.Exit(pbs.Prolog(context.Background(), os.Args))
	}
	os.Exit(sge.Prolog(context.Background(), os.Args[1:], os.Stderr))
}
