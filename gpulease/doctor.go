package main

import (
	"fmt"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/text"
)

type doctorCmd struct{}

func (c *doctorCmd) Run(a *app) error {
	var findings doctor.Findings
	if n, err := node.Open(); err != nil {
		findings.Fault("configuration", err.Error(), "fix that line; until then no GPU job starts on this host")
	} else {
		s := findScheduler(a, n.Config)
		findings = doctor.Host(a.ctx, n, a.environ, s != nil)
		if s != nil {
			findings = append(findings, s.doctor()...)
		}
	}
	if faults := findings.Print(a.stdout); faults > 0 {
		return fmt.Errorf("found %s", text.Count(faults, "fault"))
	}
	return nil
}
