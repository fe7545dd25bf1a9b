package setup

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

//go:embed jsv.sh
var jsvSource string

// jsvFiles is our client JSV, and the cell's file of default options that names it. Both lie in the common directory,
// so a submit host sees both or neither. A server JSV would take the site's one place for that, and restrict qalter.
type jsvFiles struct {
	scriptPath, defaultsPath string
	script, defaults         string // as they are
	wanted                   string // the script as it should be
}

func readJSV(c client.Client, tree install.Tree, at site) jsvFiles {
	root, cell := cellOf(c)
	common := filepath.Join(root, cell, "common")
	j := jsvFiles{scriptPath: filepath.Join(common, "gpulease-"+at.names.GPU+"-jsv"), defaultsPath: filepath.Join(common, "sge_request")}
	script, _ := files.Read(j.scriptPath, client.SpoolLimit)
	defaults, _ := files.Read(j.defaultsPath, client.SpoolLimit)
	j.script, j.defaults = string(script), string(defaults)
	shortcut := at.names.GPU
	if at.resource() != nil {
		shortcut = at.resource().Shortcut()
	}
	j.wanted = strings.NewReplacer(
		"@PROGRAM@", text.Quote(tree.Bin("gpulease")), "@RESOURCE@", at.names.GPU, "@SHORTCUT@", text.Quote(shortcut),
	).Replace(jsvSource)
	return j
}

func (j jsvFiles) line() string  { return "-jsv " + j.scriptPath + "\n" }
func (j jsvFiles) isNamed() bool { return strings.Contains("\n"+j.defaults+"\n", "\n"+j.line()) }
func (j jsvFiles) inPlace() bool { return j.isNamed() && j.script == j.wanted }

// jsvSteps puts the script in place before anything names it. Jobs run without it, so a failure is only noted.
func (s Setup) jsvSteps(j jsvFiles) []plan.Step {
	if !s.Config.SGE.JSV {
		return j.removalSteps()
	}
	if j.inPlace() {
		return nil
	}
	what := "have qsub check GPU requests: write " + j.scriptPath + ", and name it in " + j.defaultsPath
	return []plan.Step{{What: what, Do: func(context.Context) error {
		err := files.AsOwner(filepath.Dir(j.scriptPath), func() error {
			if err := files.ReplaceDurably(j.scriptPath, []byte(j.wanted)); err != nil {
				return err
			}
			return os.Chmod(j.scriptPath, 0o755)
		})
		if err == nil && strings.ContainsAny(j.scriptPath, " \t#'\"@") {
			err = errors.New("qsub could not read its path there")
		}
		if err == nil && !j.isNamed() {
			err = j.editDefaults(func(now string) string {
				return strings.TrimPrefix(strings.TrimSuffix(now, "\n")+"\n", "\n") + j.line()
			})
		}
		if err != nil {
			s.Runner.Note(fmt.Sprintf("requests are not checked at submission: %v", err))
		}
		return nil
	}}}
}

// removalSteps leaves the script until nothing names it.
func (j jsvFiles) removalSteps() []plan.Step {
	if j.script == "" && !j.isNamed() {
		return nil
	}
	return []plan.Step{{What: "remove " + j.scriptPath + ", and its line in " + j.defaultsPath, Do: func(context.Context) error {
		err := j.editDefaults(func(now string) string { return strings.Replace(now, j.line(), "", 1) })
		if err == nil && j.script != "" {
			err = files.AsOwner(filepath.Dir(j.scriptPath), func() error { return os.Remove(j.scriptPath) })
		}
		return err
	}}}
}

// editDefaults removes a file that is left empty.
func (j jsvFiles) editDefaults(edit func(now string) string) error {
	path := j.defaultsPath
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	now, err := files.Read(path, client.SpoolLimit)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return files.AsOwner(filepath.Dir(path), func() error {
		switch edited := edit(string(now)); {
		case edited == string(now):
			return nil
		case edited == "" && path == j.defaultsPath:
			return os.Remove(path)
		default:
			return files.ReplaceDurably(path, []byte(edited))
		}
	})
}
