// Command epilog releases the GPUs of a job that has ended. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/pbs"
	"github.com/gpulease/gpulease/internal/sge"
)

func main() {
	if pbs.Calls(os.Args) {
		os.Exit(pbs.Epilog(context.Background(), os.Args))
	}
	os.Exit(sge.Epilog(context.Background(), os.Args[1:], os.Stderr))
}
