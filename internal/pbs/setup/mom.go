package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	cronFile   = "/etc/cron.d/gpulease"
	profileDir = "/etc/profile.d"
	// Debian's csh does not read profileDir.
	debianCshDir = "/etc/csh/login.d"
	alarmMark    = "# The next line is gpulease's.\n"
)

// script is one of the MoM's, and the program that serves as it.
type script struct{ name, program string }

func scripts(dialect client.Dialect) []script {
	all := []script{{"prologue", "prolog"}, {"epilogue", "epilog"}}
	if dialect == client.TORQUE {
		all = append(all, script{"prologue" + mom.SisterSuffix, "prolog"}, script{"epilogue" + mom.SisterSuffix, "epilog"})
	}
	return all
}

// snippet is a link by which login shells read a shipped file.
type snippet struct{ path, target string }

func snippets(tree install.Tree) []snippet {
	all := []snippet{
		{filepath.Join(profileDir, "gpulease.sh"), tree.Share("profile.sh")},
		{filepath.Join(profileDir, "gpulease.csh"), tree.Share("profile.csh")},
	}
	if client.Exists(debianCshDir) {
		all = append(all, snippet{filepath.Join(debianCshDir, "gpulease.csh"), tree.Share("profile.csh")})
	}
	return all
}

func cronTable(tree install.Tree, c client.Conf) string {
	command := text.Command(tree.Libexec("prolog"), sensor.Option)
	if c.Dialect == client.TORQUE {
		command = client.HomeVariable + "=" + text.Quote(c.Home) + " " + command
	} else if conf := os.Getenv("PBS_CONF_FILE"); conf != "" {
		command = "PBS_CONF_FILE=" + text.Quote(conf) + " " + command
	}
	return "# Tells PBS how many GPUs this host can use.\n* * * * * root " + strings.ReplaceAll(command, "%", `\%`) + " 2>/dev/null\n"
}

// checkScripts finds this host's scripts that choose GPUs too.
func checkScripts(f *doctor.Findings, c client.Conf) {
	for _, path := range sensor.Rivals(c) {
		reportRival(f, install.Host(), path)
	}
}

func reportRival(f *doctor.Findings, hosts, path string) {
	f.Fault(hosts, path+" assigns GPUs too, so two jobs could get one",
		"take that part out of the script; if it takes locks, set gpus.legacy_locks until its jobs have ended")
}

func (p *planner) planMoM() error {
	h := p.conf.MoMHome
	switch {
	case p.Undo:
		p.removeScripts(h)
		p.removeVnodes(h)
		p.releaseEnded()
		return nil
	case p.Classic:
		if err := p.installScripts(h); err != nil {
			return err
		}
	default:
		p.removeScripts(h)
	}
	if p.Split != nil {
		return p.defineVnodes(h)
	}
	return nil
}

func (p *planner) installScripts(h client.Home) error {
	for _, s := range scripts(p.conf.Dialect) {
		path := h.Priv(s.name)
		if client.Exists(path) && !mom.IsOurs(path) {
			if client.Exists(path + mom.KeptSuffix) {
				return fmt.Errorf("both %s and %[1]s%s exist; join them into the second, and remove the first", path, mom.KeptSuffix)
			}
			p.step("keep the site's "+s.name+", which ours then runs first", text.Command("cp", "-l", "-P", path, path+mom.KeptSuffix),
				func(context.Context) error { return os.Link(path, path+mom.KeptSuffix) })
		}
		p.link("install the "+s.name, p.Tree.Libexec(s.program), path)
	}
	for _, s := range snippets(p.Tree) {
		p.link("give login shells their job's variables", s.target, s.path)
	}
	content, alarm := client.ReadText(h.Priv("config")), alarmFor(p.Config)
	if mom.ScriptAlarm(p.conf) < alarm {
		line := client.AlarmKeyword + " " + seconds(alarm)
		p.configureMoM(h, fmt.Sprintf("add %q to", line), withLine(withoutAlarm(content), alarmMark+line))
	}
	if table := cronTable(p.Tree, p.conf); client.ReadText(cronFile) != table {
		p.write("have cron check the GPUs and their leases each minute, in", cronFile, table)
	}
	return nil
}

func (p *planner) removeScripts(h client.Home) {
	if !mom.IsOurs(h.Priv("prologue")) && !mom.IsOurs(h.Priv("epilogue")) {
		return
	}
	p.remove(cronFile)
	for _, s := range snippets(p.Tree) {
		if target, _ := os.Readlink(s.path); target == s.target {
			p.remove(s.path)
		}
	}
	if content := client.ReadText(h.Priv("config")); withoutAlarm(content) != content {
		p.configureMoM(h, "take our "+client.AlarmKeyword+" from", withoutAlarm(content))
	}
	for _, s := range scripts(p.conf.Dialect) {
		switch path := h.Priv(s.name); {
		case mom.IsOurs(path) && client.Exists(path+mom.KeptSuffix):
			p.step("put the site's "+s.name+" back", text.Command("mv", path+mom.KeptSuffix, path),
				func(context.Context) error { return os.Rename(path+mom.KeptSuffix, path) })
		case mom.IsOurs(path):
			p.remove(path)
		}
	}
}

func withoutAlarm(momConfig string) string {
	before, rest, _ := strings.Cut(momConfig, alarmMark+client.AlarmKeyword)
	_, after, _ := strings.Cut(rest, "\n")
	return before + after
}

func (p *planner) configureMoM(h client.Home, what, content string) {
	p.step(fmt.Sprintf("%s %s, and send the MoM SIGHUP", what, h.Priv("config")), "", func(context.Context) error {
		if err := rewrite(h.Priv("config"), content); err != nil {
			return err
		}
		return reload(h.Priv("mom.lock"), "pbs_mom")
	})
}

// link replaces path in one step, so that no job starts without a prologue.
func (p *planner) link(what, target, path string) {
	if now, _ := os.Readlink(path); now != target {
		p.step(what, text.Command("ln", "-sf", target, path), func(context.Context) error {
			_ = os.Remove(path + ".new")
			if err := errors.Join(files.MakeDir(filepath.Dir(path)), os.Symlink(target, path+".new")); err != nil {
				return err
			}
			return os.Rename(path+".new", path)
		})
	}
}

func (p *planner) write(what, path, content string) {
	p.step(what+" "+path, "", func(context.Context) error {
		if err := files.MakeDir(filepath.Dir(path)); err != nil {
			return err
		}
		return rewrite(path, content)
	})
}

func (p *planner) remove(path string) {
	if client.Exists(path) {
		p.step("remove "+path, "", func(context.Context) error { return os.Remove(path) })
	}
}
