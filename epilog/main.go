// Command epilog releases the GPUs of a job that has ended. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/pbs/classic"
	pbsclient "github.com/gpulease/gpulease/internal/pbs/client"
	sgejob "github.com/gpulease/gpulease/internal/sge/job"
)

func main() {
	if len(os.Args) > 1 && pbsclient.IsJobID(os.Args[1]) { // Grid Engine's hook line has only options
		os.Exit(classic.Epilog(context.Background(), os.Args))
	}
	os.Exit(sgejob.Epilog(context.Background(), os.Args[1:], os.Stderr))
}
