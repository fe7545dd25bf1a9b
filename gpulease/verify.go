package main

import (
	"io"
	"os"

	pbsverify "github.com/gpulease/gpulease/internal/pbs/verify"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/verify"
	"github.com/gpulease/gpulease/internal/sys/files"
)

type jsvCmd struct{}

// Run answers for the JSV script that set-up writes. After an error, that accepts the job as it is.
func (jsvCmd) Run(a *app) error {
	cfg, err := a.config()
	if err != nil {
		return err
	}
	commands, err := client.Find(a.environ)
	if err != nil {
		return err
	}
	parameters, err := files.ReadAll(os.Stdin, 1<<20)
	if err != nil {
		return err
	}
	answer, err := verify.Answer(a.ctx, commands, cfg, parameters)
	if err == nil {
		_, err = io.WriteString(a.stdout, answer)
	}
	return err
}

type pbsSubmitCmd struct{}

// Run answers for the submission hook that set-up writes.
func (pbsSubmitCmd) Run(a *app) error {
	question, err := files.ReadAll(os.Stdin, 16<<20)
	if err == nil {
		_, err = io.WriteString(a.stdout, pbsverify.Answer(string(question)))
	}
	return err
}
