package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/text"
)

type whyCmd struct {
	Job string `arg:"" help:"A job as qstat shows it, or one task of an array: 12.3 on Grid Engine, 12[3] on PBS."`
}

// longestJobID is more than a number, a task and a server's name take.
const longestJobID = 300

func (c *whyCmd) Validate() error {
	if c.Job == "" || len(c.Job) > longestJobID || strings.HasPrefix(c.Job, "-") {
		return fmt.Errorf("%q is no job; give its number, as qstat shows it", text.Cut(c.Job, 40))
	}
	return nil
}

func (c *whyCmd) Run(a *app) error {
	cfg, err := a.config()
	if err != nil {
		return err
	}
	s := findScheduler(a, cfg)
	if s == nil {
		return errors.New("why needs the commands of Grid Engine or PBS; put them on PATH. For a qwrap command, see gpulease status")
	}
	report, err := s.why(c.Job)
	if err == nil {
		report.Print(a.stdout)
	}
	return err
}
