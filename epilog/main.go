// Command epilog releases the GPUs of a job that has ended. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/sge"
)

func main() {
	os.Exit(sge.Epilog(context.Background(), os.Args[1:], os.Stderr))
}
