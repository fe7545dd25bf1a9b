package cluster

import (
	"fmt"
	"os"
	"strings"
)

// SensorPID is the pid of a host's load sensor as the cell numbers it, or empty while there is none.
// It takes the oldest, since a child has the sensor's name until it starts its own program.
func (c *Cell) SensorPID(host string) string {
	c.T.Helper()
	return strings.TrimSpace(c.Root().MustSh(
		`for p in $(pgrep -x loadsensor); do if [[ $(readlink /proc/$p/cwd) == ` + c.Spool(host) + ` ]]; then echo $p; break; fi; done`))
}

// FreezeSensor leaves the scheduler with a host's last report until resume is called.
// It holds the ledger's lock until every thread has stopped: a sensor frozen with that lock would keep all hooks out.
func (c *Cell) FreezeSensor(host string) (resume func()) {
	c.T.Helper()
	pid := c.SensorPID(host)
	c.Root().Must("flock", c.Path("state", host, "lock"), "bash", "-ec",
		fmt.Sprintf("kill -STOP %s; while ps -L -o state= -p %[1]s | grep -qv T; do sleep 0.01; done", pid))
	return func() { c.Root().MustSh("kill -CONT " + pid) }
}

// LoseState takes a host's state directory away, as a reboot does. It does so in one step, since the sensor writes there.
func (c *Cell) LoseState(host string) {
	c.T.Helper()
	c.Check(os.Rename(c.Path("state", host), c.Path("lost-state-"+host)))
}
