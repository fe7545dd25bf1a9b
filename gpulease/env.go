package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

type envCmd struct {
	Job     string `arg:"" optional:"" help:"Which of your jobs on this host. Needed only outside a job, when you have several."`
	Shell   string `enum:"auto,sh,csh" default:"auto" help:"The syntax to print: sh or csh. The default goes by the calling shell."`
	Profile bool   `help:"For a login profile: print nothing unless this shell runs inside a job."`
}

func (c *envCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	stored, err := n.Store.Read()
	if err != nil {
		return err
	}
	now := time.Now()
	l := stored.Above(os.Getpid(), now)
	if c.Profile && l == nil {
		return nil
	}
	if l == nil || c.Job != "" {
		live := slices.DeleteFunc(stored.Leases, func(l ledger.Lease) bool { return l.Over(now) })
		l, err = ownLease(live, os.Getuid(), c.Job)
		if err != nil {
			return err
		}
	}
	if c.Profile {
		proc.LowerGroupPriority(l.Assignment.Nice) // the login shell's group
	}
	caller, _ := proc.Stat(os.Getppid())
	set, remove := "export %s=%s;\n", "unset %s;\n"
	if c.Shell == "csh" || c.Shell == "auto" && strings.HasSuffix(caller.Name, "csh") {
		set, remove = "setenv %s %s;\n", "unsetenv %s;\n"
	}
	variables := l.For(os.Getpid()).Variables(n.Tree).For(a.environ)
	for _, variable := range variables.Set {
		name, value, _ := strings.Cut(variable, "=")
		fmt.Fprintf(a.stdout, set, name, text.Quote(value))
	}
	for _, name := range variables.Remove {
		fmt.Fprintf(a.stdout, remove, name)
	}
	return nil
}

// ownLease picks the user's one job with GPUs, and does not guess between several.
func ownLease(live []ledger.Lease, uid int, job string) (*ledger.Lease, error) {
	var own []ledger.Lease
	var choices []string
	for _, l := range live {
		if l.UID == uid && len(l.GPUs) > 0 && (job == "" || l.Is(job)) {
			own = append(own, l)
			choices = append(choices,
				fmt.Sprintf(`  eval "$(gpulease env %s)"   # GPU %s, %s`, text.Quote(l.Job), l.Assignment.Labels, l.Name))
		}
	}
	switch {
	case len(own) == 1:
		return &own[0], nil
	case len(own) > 1:
		return nil, errors.New("several of your jobs hold GPUs here; say which:\n" + strings.Join(choices, "\n"))
	case job != "":
		return nil, fmt.Errorf("no job %s of yours holds a GPU on this host; see gpulease status", job)
	}
	return nil, errors.New("no job of yours holds a GPU on this host; submit one that asks for a GPU, or use qwrap")
}
