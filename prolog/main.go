// Command prolog leases a starting job its GPUs. The scheduler runs it as root.
package main

import (
	"context"
	"os"

	"github.com/gpulease/gpulease/internal/pbs/classic"
	pbsclient "github.com/gpulease/gpulease/internal/pbs/client"
	pbsjob "github.com/gpulease/gpulease/internal/pbs/job"
	pbssensor "github.com/gpulease/gpulease/internal/pbs/sensor"
	sgejob "github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

func main() {
	ctx, first := context.Background(), append(os.Args, "")[1]
	switch {
	case first == pbsjob.Option:
		exit(pbsjob.Answer(ctx, os.Stdin, os.Stdout, os.Stderr))
	case first == pbssensor.Option:
		exit(pbssensor.Run(ctx))
	case pbsclient.IsJobID(first): // Grid Engine's hook line has only options
		os.Exit(classic.Prolog(ctx, os.Args))
	default:
		os.Exit(sgejob.Prolog(ctx, os.Args[1:], os.Stderr))
	}
}

func exit(err error) {
	if err != nil {
		syslog.Report(os.Stderr, err)
		os.Exit(2)
	}
}
