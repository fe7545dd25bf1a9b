// Package setup sets PBS up, undoes that, checks it, and reads the cluster's view.
package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Setup is the request of `gpulease setup pbs`.
type Setup struct {
	Tree   install.Tree
	Config config.Config
	// Classic chooses the prologue and epilogue scripts over the hook.
	Classic bool
	Split   *Layout
	Undo    bool
	// Force goes ahead where the review would refuse.
	Force bool
}

// planner collects the steps for this host: the server's part, a MoM's part, or both.
type planner struct {
	Setup
	conf  client.Conf
	names place.Resources
	site  site // where this host is the server
	undo  undoRecord
	steps []plan.Step
	notes []string
}

// Run reviews the site and plans every step before it takes the first, so that a refusal leaves nothing half done.
func (s Setup) Run(ctx context.Context, r *plan.Runner) error {
	conf, err := client.ReadConf()
	if err != nil {
		return err
	}
	s.Classic = s.Classic || conf.Dialect == client.TORQUE
	p := &planner{Setup: s, conf: conf, names: place.Resources(s.Config.Resource)}
	if err := p.plan(ctx); err != nil {
		return err
	}
	err = r.Run(ctx, p.steps...)
	if refused, ok := errors.AsType[refusal](err); ok {
		return refused // without the runner's word that earlier steps stand
	} else if err != nil {
		return err
	}
	if conf.IsServer() && !s.Undo && !s.Classic && !p.site.inFile && (r.Apply || len(p.steps) == 0) {
		p.steps = nil
		if err := p.planKinds(ctx, r.Apply); err != nil {
			return err
		}
		if err := r.Run(ctx, p.steps...); err != nil {
			return err
		}
	}
	for _, note := range p.notes {
		r.Note(note)
	}
	if s.Undo {
		r.Finish(fmt.Sprintf("%s does not use gpulease here.", conf.Dialect))
	} else {
		r.Finish(fmt.Sprintf("Jobs get GPUs with qsub %s. gpulease doctor checks each host.", conf.GPURequest(p.names, 1)))
	}
	return nil
}

func (p *planner) plan(ctx context.Context) (err error) {
	isServer, isMoM := p.conf.IsServer(), p.conf.IsMoM()
	switch {
	case !p.conf.Privileged():
		return fmt.Errorf("only root can read and change %s's set-up; run this with sudo", p.conf.Dialect)
	case p.conf.Dialect == client.TORQUE && p.Split != nil:
		return errors.New("TORQUE has no vnodes; leave out --split-nodes")
	case p.conf.Dialect == client.TORQUE && !isMoM:
		return errors.New("this host runs no MoM; under TORQUE, run this on each execution host")
	case !isServer && (!isMoM || !p.Classic && p.Split == nil && !p.Undo):
		return errors.New("this host runs no PBS server; run this where the server and the scheduler run")
	}
	if isServer {
		p.site, err = survey(ctx, p.conf, p.names)
		p.undo = p.site.undo
	}
	if err == nil {
		err = p.accept(p.review(ctx))
	}
	switch {
	case err != nil:
		return err
	case isServer && p.Undo:
		p.undoServer()
	case isServer:
		err = p.planServer()
	}
	if err == nil && isMoM {
		err = p.planMoM()
	}
	return err
}

// review finds what speaks against this run, on the server and on this host.
func (p *planner) review(ctx context.Context) (f doctor.Findings) {
	if p.Undo {
		return p.reviewUndo(ctx)
	}
	if p.conf.IsServer() {
		f = review(p.site, choice{p.Classic, p.Split != nil})
	}
	if p.conf.IsMoM() {
		checkScripts(&f, p.conf)
	}
	if p.conf.Dialect == client.TORQUE {
		checkTorqueRights(ctx, &f, p.conf)
	}
	return f
}

// refusal lists the faults for which nothing is changed.
type refusal doctor.Findings

func (r refusal) Error() string {
	var list strings.Builder
	for _, f := range r {
		fmt.Fprintf(&list, "\n  %s: %s\n    fix: %s", f.Topic, text.Plain(f.Text), text.Plain(f.Fix))
	}
	return "nothing is changed, since some jobs would not run as they do now:" + list.String() +
		"\nfix that and run the same command again, or add --force to go ahead as it is"
}

// accept refuses on a fault, unless forced. It notes all else that is not in order.
func (p *planner) accept(findings doctor.Findings) error {
	var faults refusal
	for _, f := range findings {
		if f.Level == doctor.Fault && !p.Force {
			faults = append(faults, f)
		} else if f.Level != doctor.OK {
			p.note("%s: %s. Fix: %s", f.Topic, f.Text, f.Fix)
		}
	}
	if len(faults) > 0 {
		return faults
	}
	return nil
}

func (p *planner) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *planner) step(what, command string, do func(context.Context) error) {
	p.steps = append(p.steps, plan.Step{What: what, Command: command, Do: do})
}

// qmgr plans a directive. remember, if not nil, first notes it for an undo.
func (p *planner) qmgr(what, directive string, remember func(*undoRecord)) {
	p.step(what, text.Command("qmgr", "-c", directive), func(ctx context.Context) error {
		if err := p.saveUndoRecord(remember); err != nil {
			return err
		}
		return p.conf.Qmgr(ctx, directive)
	})
}

// setAttributes plans the directive that gives an object these attributes, if it lacks any.
func (p *planner) setAttributes(what, kind, name string, have client.Record, want []attribute, remember func(*undoRecord)) {
	var changes []string
	for _, a := range want {
		if !strings.EqualFold(have.Values[a.name], a.value) {
			changes = append(changes, fmt.Sprintf("%s=%q", a.name, a.value))
		}
	}
	if len(changes) > 0 {
		p.qmgr(what, fmt.Sprintf("set %s %s %s", kind, name, strings.Join(changes, ",")), remember)
	}
}

// rewrite replaces a daemon's configuration file, keeping its mode and owner.
func rewrite(path, content string) error {
	info, missing := os.Stat(path)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := files.ReplaceDurably(path, []byte(content)); err != nil || missing != nil {
		return err
	}
	return errors.Join(os.Chmod(path, info.Mode()), os.Chown(path, files.Owner(info), int(info.Sys().(*syscall.Stat_t).Gid)))
}

// reload makes a daemon read its configuration again. One that is down does so when it starts.
func reload(lockFile, name string) error {
	pid, _, _ := strings.Cut(client.ReadText(lockFile), "\n")
	if p, _ := proc.Stat(client.Number(pid)); p.Name == name {
		return syscall.Kill(p.PID, syscall.SIGHUP)
	}
	return nil
}
