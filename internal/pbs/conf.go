// Package pbs holds all that gpulease knows of PBS Professional, OpenPBS and TORQUE.
package pbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// fileLimit bounds each of PBS's configuration files.
const fileLimit = 4 << 20

// ErrAbsent is returned on a host where no PBS is configured.
var ErrAbsent = errors.New("PBS is not configured on this host")

// Conf is what pbs.conf says of this host.
type Conf struct {
	Exec, Home, MoMHome string
	NodeName            string // of the natural vnode, where that is not the host's name
	// NoServer and NoMoM are set where the file says that this host does not start one.
	NoServer, NoMoM bool
}

// ReadConf reads /etc/pbs.conf, or the file that PBS_CONF_FILE names.
func ReadConf() (Conf, error) {
	path := cmp.Or(os.Getenv("PBS_CONF_FILE"), "/etc/pbs.conf")
	data, err := files.Read(path, fileLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return Conf{}, fmt.Errorf("%w: there is no %s; set PBS_CONF_FILE if it is elsewhere", ErrAbsent, path)
	}
	if err != nil {
		return Conf{}, err
	}
	values := parseSettings(string(data))
	c := Conf{Exec: values["PBS_EXEC"], Home: values["PBS_HOME"], NodeName: values["PBS_MOM_NODE_NAME"]}
	c.MoMHome = cmp.Or(values["PBS_MOM_HOME"], c.Home)
	c.NoServer, c.NoMoM = values["PBS_START_SERVER"] == "0", values["PBS_START_MOM"] == "0"
	if !filepath.IsAbs(c.Exec) {
		return Conf{}, fmt.Errorf("%s names no PBS_EXEC; add that line", path)
	}
	return c, nil
}

func (c Conf) schedConfig() string { return filepath.Join(c.Home, "sched_priv/sched_config") }

// privileged reports whether this user may read PBS's private directories.
func (c Conf) privileged() bool {
	info, err := os.Stat(c.Home)
	return os.Geteuid() == 0 || err == nil && files.Owner(info) == os.Geteuid()
}

func (c Conf) isServer() bool { return !c.NoServer && exists(c.schedConfig()) }

// isMoM also knows a MoM that was started by hand.
func (c Conf) isMoM() bool {
	h := home(c.MoMHome)
	return exists(h.priv()) && (!c.NoMoM || exists(h.priv("mom.lock")))
}

// parseSettings reads NAME=VALUE lines, as in pbs.conf and in a MoM's record of a hook.
func parseSettings(content string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(strings.TrimPrefix(content, "\ufeff")) {
		if name, value, ok := strings.Cut(line, "="); ok {
			values[strings.TrimSpace(name)] = strings.Trim(value, " \t\r\n\"'")
		}
	}
	return values
}

// readText returns a configuration file, or nothing if it cannot be read.
func readText(path string) string {
	data, _ := files.Read(path, fileLimit)
	return string(data)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// resources names what gpulease defines on the server. Its value is the consumable's name.
type resources string

func (r resources) count() string      { return string(r) }
func (r resources) memory() string     { return string(r) + "_mem" }
func (r resources) model() string      { return string(r) + "_type" }
func (r resources) capability() string { return string(r) + "_cc" }
func (r resources) state() string      { return string(r) + "_state" }
