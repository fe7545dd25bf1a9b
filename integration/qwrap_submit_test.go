package integration

import (
	"strings"
	"testing"
)

// Each script is submitted with qsub and with qwrap submit, and must have the same name, state and output.
func TestQwrapSubmitReadsAScriptAsQsubDoes(t *testing.T) {
	l := startLab(t, 8)
	const show = "echo \"[$*] ${BASH_VERSION:+bash} $V\"\n"
	type job struct{ defaults, options, script string }
	jobs := map[string]job{
		"quotes":    {script: "#$ -N \"quoted\" # -N comment\n#$ -S \"/bin/bash\" -v V=\"a b\"\n" + show},
		"comment":   {script: "#$ -S /bin/bash # not /bin/cat\n#$ -v V=1 #-N no\n" + show},
		"defaults":  {defaults: "-N inherited -S /bin/cat", script: "read by cat\n"},
		"cleared":   {defaults: "-N inherited", script: "#$ -N own\n#$ -clear\n#$ -cwd -S /bin/sh\n" + show},
		"file":      {options: "-@ " + l.Write("options", "-N filed -S /bin/cat\n"), script: "read by cat\n"},
		"typed":     {options: "-N typed -b n -S /bin/cat", script: "#$ -N no\nread by cat\n"},
		"prefix":    {options: "-C '#G'", script: "#G -N prefixed -S /bin/bash\n#$ -N no -S /bin/cat\n" + show},
		"by-host":   {script: "#$ -S node1:/bin/cat,/bin/sh\nread by cat\n"},
		"login":     {script: "#$ -S /bin/bash\nfrom_profile\n"},
		"binary":    {defaults: "-b y -S /bin/sh", script: "#!/bin/sh\n#$ -N no\n" + show},
		"dos":       {script: "#!/bin/sh\r\n#$ -N dos -S /bin/sh\r\necho ran\r\n"},
		"shebang":   {script: "#!\t/bin/bash  -e -\n#$ -S /bin/sh\n" + show},
		"no-shell":  {script: "#!/bin/missing\n#$ -S /bin/missing\n" + show},
		"no-line":   {script: "\xef\xbb\xbf#!/bin/cat 2>/dev/null\n#$ -S /bin/sh -e /dev/null\n" + show},
		"bad-flag":  {script: "#$ -no-such-flag\n" + show},
		"late-flag": {script: "#!/bin/sh\n" + show + "#$ -S /bin/sh -v V=late"},
	}
	l.alice.MustSh("echo 'from_profile() { echo function; }' >.bash_profile")
	for _, mode := range []string{"unix_behavior", "posix_compliant"} {
		l.Root().Must("qconf", "-mattr", "queue", "shell_start_mode", mode, "all.q")
		ids := map[string][2]string{}
		for name, j := range jobs {
			var pair [2]string
			for i, command := range []string{"qsub", "qwrap --quiet --busy wait submit"} {
				out, _ := l.alice.Sh("mkdir -p " + name + " && cd " + name + " && echo '" + j.defaults + "' >.sge_request && " +
					command + " -terse " + j.options + " " + l.Write(name+".sh", j.script) + " 2>/dev/null")
				pair[i], _, _ = strings.Cut(out, "\n")
			}
			ids[name] = pair
		}
		l.Await("the jobs to end or fail", func() bool {
			listed := l.alice.Must("qstat")
			return strings.Count(listed, " alice ") == strings.Count(listed, " Eqw ")
		})
		outcome := func(id string) string {
			if id == "" || strings.Trim(id, "0123456789") != "" {
				return "refused"
			}
			out, _ := l.alice.Sh("if qstat -j " + id + " >/dev/null 2>&1; then echo Eqw; exit; fi; " +
				"for f in $(find . -name '*.o" + id + "'); do echo ${f%.o*} | sed 's/[./]G[0-9]-/\\//'; cat $f; done")
			return out
		}
		for name, pair := range ids {
			equal(t, name+" under "+mode, outcome(pair[1]), outcome(pair[0]))
		}
		equal(t, "a missing shell under "+mode, outcome(ids["no-shell"][1]), "Eqw\n")
		contains(t, outcome(ids["prefix"][1]), "prefixed\n[] ")
		l.alice.Must("qdel", "-u", "alice")
	}
}

func TestQwrapFindsGridEngineWhereQstatWorks(t *testing.T) {
	l := startLab(t, 1)
	named := l.bob.Qsub("-N", "g0_mine", "-b", "y", "sleep", "600")
	l.Await("the named job", func() bool { return strings.Contains(l.bob.Must("qstat", "-s", "r"), "g0_mine") })
	// As in Debian's packages, a wrapper sets the variables. This site has one for qstat only.
	settings := strings.TrimSpace(l.alice.MustSh("echo $SGE_ROOT/default/common/settings.sh"))
	l.Write("wrappers/qstat", "#!/bin/sh\n. "+settings+"\nexec qstat \"$@\"\n")
	out, _ := l.alice.On("node1").Run("env", "-i", "PATH="+l.Path("wrappers"), l.Bin("qwrap"), "--busy", "fail", "/bin/true")
	contains(t, out, "GPU 0: named by job "+named+".1")
}
