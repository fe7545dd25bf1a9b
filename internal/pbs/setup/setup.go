// Package setup sets PBS up, undoes that, checks it, and reads the cluster's view.
package setup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/pbs/client"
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
}

// planner collects the steps for this host: the server's part, a MoM's part, or both.
type planner struct {
	Setup
	conf  client.Conf
	names client.Resources
	undo  undoRecord
	steps []plan.Step
	notes []string
}

// Run plans every step before it takes the first, so that a refusal leaves nothing half done.
func (s Setup) Run(ctx context.Context, r *plan.Runner) error {
	conf, err := client.ReadConf()
	if err != nil {
		return err
	}
	p := &planner{Setup: s, conf: conf, names: client.Resources(s.Config.Resource)}
	switch {
	case !conf.Privileged():
		return errors.New("only root can read and change PBS's set-up; run this with sudo")
	case !conf.IsServer() && (!conf.IsMoM() || !s.Classic && s.Split == nil && !s.Undo):
		return errors.New("this host runs no PBS server; run this where the server and the scheduler run")
	}
	if conf.IsServer() {
		if err := p.planServer(ctx); err != nil {
			return err
		}
	}
	if conf.IsMoM() {
		if err := p.planMoM(); err != nil {
			return err
		}
	}
	if err := r.Run(ctx, p.steps...); err != nil {
		return err
	}
	for _, note := range p.notes {
		r.Note(note)
	}
	if s.Undo {
		r.Finish("PBS does not use gpulease here.")
	} else {
		r.Finish(fmt.Sprintf("Jobs get GPUs with qsub -l %s=1. gpulease doctor checks each host.", p.names))
	}
	return nil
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
func (p *planner) setAttributes(what, kind, name string, have client.Record, want []attribute) {
	var changes []string
	for _, a := range want {
		if !strings.EqualFold(have.Values[a.name], a.value) {
			changes = append(changes, fmt.Sprintf("%s=%q", a.name, a.value))
		}
	}
	if len(changes) > 0 {
		p.qmgr(what, fmt.Sprintf("set %s %s %s", kind, name, strings.Join(changes, ",")), nil)
	}
}

const undoVersion = 1

// undoRecord is what set-up has added to a server, so that an undo takes nothing of the site's.
type undoRecord struct {
	Version      int      `json:"version"`
	Resources    []string `json:"resources,omitempty"`
	Scheduled    []string `json:"scheduled,omitempty"` // in the scheduler's "resources:" line
	Operators    []string `json:"operators,omitempty"`
	Queues       []string `json:"queues,omitempty"`
	DefaultQueue *string  `json:"default_queue,omitempty"` // as it was before
	Cycle        string   `json:"cycle,omitempty"`         // likewise
}

func undoFile(c client.Conf) string { return filepath.Join(c.Home, "sched_priv/gpulease.json") }

func readUndoRecord(c client.Conf) (undoRecord, error) {
	m := undoRecord{Version: undoVersion}
	if content := client.ReadText(undoFile(c)); content != "" && (json.Unmarshal([]byte(content), &m) != nil || m.Version != undoVersion) {
		return m, fmt.Errorf("%s is damaged or of a later release; without it, --undo keeps what set-up has added to the server", undoFile(c))
	}
	return m, nil
}

func (p *planner) saveUndoRecord(change func(*undoRecord)) error {
	if change == nil {
		return nil
	}
	change(&p.undo)
	data, err := json.Marshal(p.undo)
	if err != nil {
		return err
	}
	return files.ReplaceDurably(undoFile(p.conf), data)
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
