package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

// builder returns a function that runs a build tool, after making sure that the tools named are there.
func builder(t *testing.T, tools ...string) func(name string, args ...string) string {
	for _, tool := range tools {
		if _, err := exec.LookPath(tool); err != nil {
			cluster.Missing(t, "this test needs "+tool)
		}
	}
	return func(name string, args ...string) string {
		t.Helper()
		out, err := cluster.Exec(name, args...)
		if err != nil {
			t.Fatal(err)
		}
		return out
	}
}

// runsAGPUJob starts a cell in which tree stands in place of the checkout's build, and returns it
// after a job has had a GPU. The GPUs come through the tree's own nvmlprobe, from a fake NVML.
func runsAGPUJob(t *testing.T, tree string) *cluster.Cell {
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	c.Check(os.RemoveAll(c.Prefix))
	c.Check(os.Rename(tree, c.Prefix))
	nvml, err := probetest.Build(c.Dir)
	c.Check(err)
	c.Check(nvml.SetState("gpu GPU-prohibited\nmode 2\ngpu GPU-good"))
	c.Configure("[probe]\nsource = \"nvml\"\nnvml = \"" + string(nvml) + "\"")
	c.Setup()
	equal(t, "the job's GPUs", c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work())).GPUs, "1")
	c.AssertClean()
	contains(t, c.Alice().On("node1").Must("qwrap", "printenv", "GPULEASE_UUIDS"), "GPU-good")
	return c
}

func TestPackageRunsAGPUJob(t *testing.T) {
	t.Parallel()
	must, dist := builder(t, "dpkg-deb", "readelf", "cc"), t.TempDir()
	if out, err := cluster.Exec("make", "-s", "-C", cluster.Checkout(), "nfpm"); err != nil {
		cluster.Missing(t, "nfpm cannot be had: "+out)
	}
	log := must("make", "-s", "-C", cluster.Checkout(), "dist", "DIST="+dist, "DIST_ARCHS="+runtime.GOARCH, "VERSION=v1.2.3-rc1")
	contains(t, log, "nvmlprobe binds lazily", ".rpm")
	must("sh", "-c", `cd "$0" && sha256sum -c SHA256SUMS`, dist)
	contains(t, must("tar", "-tf", filepath.Join(dist, "gpulease-1.2.3~rc1-linux-"+runtime.GOARCH+".tar.gz")),
		"/bin/qwrap\n", "/libexec/gpulease/launch\n", "/libexec/gpulease/nvmlprobe\n", "/share/gpulease/apptainer.env\n", "/share/man/man1/gpulease.1.gz\n")

	deb := filepath.Join(dist, "gpulease_1.2.3~rc1-1_"+runtime.GOARCH+".deb")
	listing := must("dpkg-deb", "--contents", deb)
	contains(t, listing, "/man1/qwrap.1.gz\n", "/bash-completion/completions/gpulease\n", "/zsh/vendor-completions/_qwrap\n",
		"/fish/vendor_completions.d/gpulease.fish\n", "/doc/gpulease/THIRD-PARTY-LICENSES\n", "/share/gpulease/profile.sh\n",
		"/share/gpulease/apptainer.env\n")
	for line := range strings.Lines(listing) {
		if f := strings.Fields(line); f[1] != "root/root" || f[0] != "drwxr-xr-x" && f[0] != "-rwxr-xr-x" && f[0] != "-rw-r--r--" {
			t.Errorf("wrong owner or mode: %s", line)
		}
	}
	must("dpkg-deb", "-x", deb, filepath.Join(dist, "root"))
	c := runsAGPUJob(t, filepath.Join(dist, "root/usr"))
	for _, program := range []string{c.Bin("gpulease"), c.Bin("qwrap"), c.Libexec("nvmlprobe")} {
		contains(t, must(program, "--version"), "v1.2.3-rc1")
	}
}

// The clone holds the last commit, so this test misses what is not committed yet.
func TestInstallFromAFreshCloneRunsAGPUJob(t *testing.T) {
	t.Parallel()
	must, dir := builder(t, "git", "cc", "readelf"), t.TempDir()
	if _, err := os.Stat(filepath.Join(cluster.Checkout(), ".git")); err != nil {
		t.Skip("the source is no git checkout")
	}
	clone, tree := filepath.Join(dir, "clone"), filepath.Join(dir, "staged/opt/gpulease")
	must("git", "clone", "-q", cluster.Checkout(), clone)
	must("make", "-s", "-C", clone, "install", "DESTDIR="+filepath.Join(dir, "staged"), "PREFIX=/opt/gpulease")
	equal(t, "changes that the build left in the clone", must("git", "-C", clone, "status", "--porcelain"), "")
	must("rm", "-rf", clone)

	check := filepath.Join(cluster.Checkout(), "packaging/check")
	must(check, tree)
	refusal, _ := cluster.Exec(check, tree, "2.0")
	contains(t, refusal, "newer than 2.0")
	contains(t, must("cat", filepath.Join(tree, "share/man/man1/gpulease.1")), `.SS "gpulease setup sge"`, "EXIT STATUS")
	contains(t, must("cat", filepath.Join(tree, "share/man/man1/qwrap.1")), `\-\-busy`)
	runsAGPUJob(t, tree)
}

func TestCheckRefusesALauncherThatIsNotStatic(t *testing.T) {
	t.Parallel()
	must, in := builder(t, "readelf"), cluster.Install(t, 0, "")
	check := filepath.Join(cluster.Checkout(), "packaging/check")
	must(check, in.Prefix)
	for _, launcher := range []string{"#!/bin/sh\n", must("cat", "/bin/sh")} {
		in.Write("prefix/libexec/gpulease/launch", launcher)
		refusal, _ := cluster.Exec(check, in.Prefix)
		contains(t, refusal, "launch is not static")
	}
}
