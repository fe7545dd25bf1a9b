package pbs

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// prepareCgroups lets pbs_cgroups find the simulated GPUs, and gives each node cgroups of its own to work in.
func (c cluster) prepareCgroups() {
	controllers := []string{"cpuacct", "cpuset", "devices"}
	for _, controller := range controllers {
		if _, err := os.Stat("/sys/fs/cgroup/" + controller + "/tasks"); err != nil {
			c.t.Skip("pbs_cgroups needs cgroup v1")
		}
	}
	c.t.Cleanup(func() {
		c.stopCluster()
		for _, controller := range controllers {
			tops, _ := filepath.Glob("/sys/fs/cgroup/" + controller + "/" + filepath.Base(c.dir) + "-node?")
			var groups []string
			for _, top := range tops {
				must(c.t, filepath.WalkDir(top, func(path string, d fs.DirEntry, err error) error {
					if err == nil && d.IsDir() {
						groups = append(groups, path)
					}
					return err
				}))
			}
			for _, group := range slices.Backward(groups) {
				eventually(c.t, "the removal of "+group, func() bool { return os.Remove(group) == nil })
			}
		}
	})
	smi := "#!/bin/sh\necho \"<nvidia_smi_log>"
	for i := range 4 {
		smi += fmt.Sprintf("<gpu id='00000000:%02x:00.0'><minor_number>%d</minor_number><uuid>GPU-$(hostname)-%[2]d</uuid></gpu>", i+3, i)
	}
	write(c.t, c.path("nvidia-smi"), smi+"</nvidia_smi_log>\"\n")
	for _, host := range nodes() {
		c.root(host, fmt.Sprintf(`set -e; own=%s-%s; mkdir /run/cgroup /run/dev
			mount -t tmpfs tmpfs /run/cgroup
			for c in %s; do
				mkdir /sys/fs/cgroup/$c/$own /run/cgroup/$c
				mount --bind /sys/fs/cgroup/$c/$own /run/cgroup/$c
			done
			for f in cpuset.cpus cpuset.mems; do cat /sys/fs/cgroup/cpuset/$f >/run/cgroup/cpuset/$f; done
			umount -R /sys/fs/cgroup; mount --move /run/cgroup /sys/fs/cgroup
			mount -t tmpfs tmpfs /sys/bus/pci/devices
			mount -t tmpfs -o mode=755 tmpfs /run/dev
			cp -a /dev/{null,zero,urandom,tty,fd,stdin,stdout,stderr} /run/dev
			for i in 0 1 2 3; do mkdir /sys/bus/pci/devices/0000:0$((i + 3)):00.0; mknod -m 666 /run/dev/nvidia$i c 195 $i; done
			mount --move /run/dev /dev`, filepath.Base(c.dir), host, strings.Join(controllers, " ")))
	}
}

// configureCgroups allows every device, or all that a job needs apart from the GPUs.
func (c cluster) configureCgroups(devices, narrow bool) {
	allow := `"b *:* rwm", "c *:* rwm"`
	if narrow {
		allow = `"c 1:* rwm", "c 5:* rwm"`
	}
	content := fmt.Sprintf(`{"cgroup_prefix": "pbs_jobs", "nvidia-smi": %q, "use_hyperthreads": true, "cgroup": {
		"cpuacct": {"enabled": true}, "cpuset": {"enabled": true},
		"devices": {"enabled": %v, "allow": [%s]}}}`+"\n", c.path("nvidia-smi"), devices, allow)
	write(c.t, c.path("cgroups.json"), content)
	c.root("master", "qmgr -c 'import hook pbs_cgroups application/x-config default "+c.path("cgroups.json")+"'")
	for _, host := range nodes() {
		eventually(c.t, "the configuration's copy", func() bool {
			return read(c.path("pbs", host, "spool/mom_priv/hooks/pbs_cgroups.CF")) == content
		})
	}
}

// startCgroups enables the hook, which makes its cgroups as a MoM starts.
func (c cluster) startCgroups() {
	c.enable("pbs_cgroups", true)
	for _, host := range nodes() {
		c.killMoM(host, "TERM")
		c.startMoM(host)
	}
}

func TestRealBesideCgroups(t *testing.T) {
	c := startCluster(t)
	c.prepareCgroups()
	c.configureCgroups(false, false)
	c.startCgroups()
	c.configure(`resource = "ngpus"`)
	contains(t, c.fails("master", "root", "gpulease setup pbs"), "rejects every job that asks for ngpus", `resource = "gpu"`)
	c.configure("")
	c.root("master", "gpulease setup pbs --apply")
	c.offers("node1", "gpu", "4")
	c.test("its devices off", func(t *testing.T, c cluster) {
		contains(t, c.started(c.submit("-l gpu=2"), 1), "cuda=[0,1]")
	})

	c.configureCgroups(true, true)
	contains(t, c.fails("master", "root", "gpulease setup pbs"), "denies every GPU")
	contains(t, c.fails("node1", "root", "gpulease doctor"), "denies every GPU")
	c.configure(`resource = "ngpus"`)
	c.root("master", "gpulease setup pbs --apply")
	c.startCgroups()
	c.offers("node1", "ngpus_cc", "8")
	c.test("its choice is followed", func(t *testing.T, c cluster) {
		// Left to itself, gpulease would take the card that the name asks for.
		for _, name := range []string{"G1-x", "G2-x"} {
			out := c.script("-N "+name+" -l ngpus=1,host=node1",
				`echo "$CUDA_VISIBLE_DEVICES=$GPULEASE_UUIDS"; cat /dev/nvidia$GPULEASE_GPUS /dev/nvidia$((($GPULEASE_GPUS + 1) % 4))`)
			id, _, _ := strings.Cut(out[strings.LastIndex(out, "=GPU-")+1:], "\n")
			contains(t, out, id+"="+id, "nvidia"+id[len(id)-1:]+": No such device", "Operation not permitted")
		}
	})
}
