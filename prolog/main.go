// Command prolog leases a starting job its GPUs. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/sge"
)

func main() {
	os.Exit(sge.Prolog(context.Background(), os.Args[1:], os.Stderr))
}
