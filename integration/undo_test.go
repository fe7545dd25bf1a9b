package integration

import (
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

func TestUndoClearsLoadValuesThatTheQmasterHasKept(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	root := c.Root()
	before := root.MustSh(configuration)
	c.Setup()

	// The sensor's values end, as they do in an undo, while the qmaster acknowledges no report.
	sensor := c.Write("sensor", "#!/bin/sh\n"+c.Libexec("loadsensor")+` | while read -r line; do
		case $line in *:*) [ ! -e `+c.Path("ended")+` ] || continue ;; end) echo >>`+c.Path("out/reports")+` ;; esac
		echo "$line"
	done`)
	const reread = "; qconf -sconf global >global; qconf -Mconf $PWD/global"
	twoReports := func() {
		count := len(c.Read("out/reports"))
		c.Await("two reports", func() bool { return len(c.Read("out/reports")) >= count+2 })
	}
	root.MustSh("echo load_sensor " + sensor + " >node1; qconf -Mconf $PWD/node1" + reread)
	twoReports()
	qmaster := strings.TrimSpace(c.Read("cell/spool/qmaster/qmaster.pid"))
	root.MustSh("kill -STOP " + qmaster)
	twoReports()
	c.Write("ended", "")
	twoReports()
	root.MustSh("kill -CONT " + qmaster + "; qconf -dconf node1" + reread)
	c.Await("the values that never change to go", func() bool { return !strings.Contains(root.Must("qconf", "-se", "node1"), "gpu_total") })
	contains(t, root.Must("qconf", "-se", "node1"), "gpu_time")
	out, _ := root.Run("gpulease", "status", "--cluster")
	contains(t, out, "its load sensor does not report")

	contains(t, c.Setup("--undo"), "the qmaster has kept load values of node1")
	equal(t, "the configuration after an undo", root.MustSh(configuration), before)
}
