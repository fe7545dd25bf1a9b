package main

import (
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	pbsclient "github.com/gpulease/gpulease/internal/pbs/client"
	pbssetup "github.com/gpulease/gpulease/internal/pbs/setup"
	"github.com/gpulease/gpulease/internal/remote"
	sgeclient "github.com/gpulease/gpulease/internal/sge/client"
	sgesetup "github.com/gpulease/gpulease/internal/sge/setup"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/why"
)

// scheduler is what doctor, why and the cluster view need of one.
type scheduler struct {
	cluster func() (status.Cluster, error)
	doctor  func() doctor.Findings
	remote  func(host string) (remote.Host, error)
	why     func(job string) (why.Report, error)
}

// findScheduler returns the scheduler whose commands this host has, or nil. qwrap looks in the same order.
func findScheduler(a *app, cfg config.Config) *scheduler {
	if c, err := sgeclient.Find(a.environ); err == nil {
		return &scheduler{
			cluster: func() (status.Cluster, error) { return sgesetup.Cluster(a.ctx, c, cfg) },
			doctor:  func() doctor.Findings { return sgesetup.Doctor(a.ctx, c, cfg) },
			remote:  func(host string) (remote.Host, error) { return sgesetup.Remote(a.ctx, c, cfg, host) },
			why:     func(job string) (why.Report, error) { return sgesetup.Why(a.ctx, c, cfg, job) },
		}
	}
	if conf, err := pbsclient.ReadConf(); err == nil {
		return &scheduler{
			cluster: func() (status.Cluster, error) { return pbssetup.Cluster(a.ctx, conf, cfg) },
			doctor:  func() doctor.Findings { return pbssetup.Doctor(a.ctx, conf, cfg) },
			remote:  func(host string) (remote.Host, error) { return pbssetup.Remote(a.ctx, conf, cfg, host) },
			why:     func(job string) (why.Report, error) { return pbssetup.Why(a.ctx, conf, cfg, job) },
		}
	}
	return nil
}
