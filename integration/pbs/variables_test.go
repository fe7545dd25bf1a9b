package pbs

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// harmfulVariables would act on a loader, the Go runtime, Python, a shell and PBS's clients.
func harmfulVariables() []string {
	return []string{
		"LD_SHOW_AUXV=1", "GOMEMLIMIT=no-size", "PYTHONPATH=/from-the-job", "PYTHONHOME=/from-the-job",
		"BASH_ENV=/from-the-job", "PBS_CONF_FILE=/from-the-job",
	}
}

// spyScript adds its own variables and its parent's to a file in the directory "seen".
// The file's name is the host, the program and, for the hook, the event.
const spyScript = `#!/bin/bash
name=@NAME@
if [[ $1 == --pbs-hook ]]; then
	question=$(mktemp)
	cat >"$question"
	exec <"$question"
	name+=" $(tr '\0' '\n' <"$question" | sed -n 's/^event=//p')"
	rm "$question"
fi
cat /proc/$$/environ /proc/$PPID/environ | tr '\0' '\n' >>"@DIR@/seen/$(hostname) $name"
`

// spyOnRoot makes our programs, a health check and the named scripts in node1's mom_priv
// record their variables, until the test ends.
func (c cluster) spyOnRoot(siteScripts ...string) {
	must(c.t, os.Mkdir(c.path("seen"), 0o755))
	c.replaceWithSpy(c.path("check"), "")
	for _, name := range siteScripts {
		c.replaceWithSpy(c.path("pbs/node1/spool/mom_priv", name), "")
	}
	for _, name := range []string{"prolog", "epilog"} {
		path := c.path("tree/libexec/gpulease", name)
		must(c.t, os.Link(path, path+".real"))
		c.replaceWithSpy(path, fmt.Sprintf(`exec -a "$0" %s.real "$@"`, path))
	}
	c.configure(fmt.Sprintf("health.check = %q", c.path("check")))
	c.t.Cleanup(func() { c.configure("") })
}

// replaceWithSpy takes one step each way, since a periodic report may start the program at any time.
func (c cluster) replaceWithSpy(path, lastLine string) {
	existed := os.Link(path, path+".before") == nil
	write(c.t, path+".new", strings.NewReplacer("@NAME@", filepath.Base(path), "@DIR@", c.dir).Replace(spyScript)+lastLine+"\n")
	must(c.t, os.Rename(path+".new", path))
	c.t.Cleanup(func() {
		if existed {
			must(c.t, os.Rename(path+".before", path))
		} else {
			must(c.t, os.Remove(path))
		}
	})
}

// submitWithHarmfulVariables runs a job to its end. The variables must act on its own programs alone.
func (c cluster) submitWithHarmfulVariables(options, commands string) {
	c.t.Helper()
	out := c.script(options+" -v "+strings.Join(harmfulVariables(), ","), "env; unset PBS_CONF_FILE; "+commands)
	contains(c.t, out, harmfulVariables()...)
	contains(c.t, out, "has GPU 0", "AT_EUID:")
	equal(c.t, "what the loader printed for root", regexp.MustCompile(`AT_E?UID: +0\n`).FindString(out), "")
	c.drain()
}

// rootGotNoneOfThem requires a record from each of the programs, and reads those of all others too.
func (c cluster) rootGotNoneOfThem(programs ...string) {
	c.t.Helper()
	for _, program := range programs {
		if !strings.Contains(read(c.path("seen", program)), "PATH=") {
			c.t.Errorf("%q has recorded nothing", program)
		}
	}
	records, err := filepath.Glob(c.path("seen/*"))
	must(c.t, err)
	for _, path := range records {
		for _, variable := range harmfulVariables() {
			if strings.Contains(read(path), variable) {
				c.t.Errorf("%q or its parent got the job's %s", filepath.Base(path), variable)
			}
		}
	}
}
