package main

import (
	"context"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs"
	"github.com/gpulease/gpulease/internal/sge"
	"github.com/gpulease/gpulease/internal/status"
)

// scheduler is what doctor and the cluster view need of one.
type scheduler interface {
	Cluster(context.Context, config.Config) (status.Cluster, error)
	Doctor(context.Context, config.Config) doctor.Findings
}

// findScheduler returns the scheduler whose commands this host has, or nil.
func findScheduler(environ []string) scheduler {
	if client, err := sge.FindClient(environ); err == nil {
		return client
	}
	if conf, err := pbs.ReadConf(); err == nil {
		return conf
	}
	return nil
}
