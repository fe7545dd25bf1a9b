// Package client is what every part knows of PBS Professional, OpenPBS and TORQUE: its configuration,
// its directories and its commands, and how it writes a request.
package client

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// FileLimit bounds each of PBS's configuration files.
const FileLimit = 4 << 20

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
	data, err := files.Read(path, FileLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return Conf{}, fmt.Errorf("%w: there is no %s; set PBS_CONF_FILE if it is elsewhere", ErrAbsent, path)
	}
	if err != nil {
		return Conf{}, err
	}
	values := ParseSettings(string(data))
	c := Conf{Exec: values["PBS_EXEC"], Home: values["PBS_HOME"], NodeName: values["PBS_MOM_NODE_NAME"]}
	c.MoMHome = cmp.Or(values["PBS_MOM_HOME"], c.Home)
	c.NoServer, c.NoMoM = values["PBS_START_SERVER"] == "0", values["PBS_START_MOM"] == "0"
	if !filepath.IsAbs(c.Exec) {
		return Conf{}, fmt.Errorf("%s names no PBS_EXEC; add that line", path)
	}
	return c, nil
}

func (c Conf) SchedConfig() string { return filepath.Join(c.Home, "sched_priv/sched_config") }

// Privileged reports whether this user may read PBS's private directories.
func (c Conf) Privileged() bool {
	info, err := os.Stat(c.Home)
	return os.Geteuid() == 0 || err == nil && files.Owner(info) == os.Geteuid()
}

func (c Conf) IsServer() bool { return !c.NoServer && Exists(c.SchedConfig()) }

// IsMoM also knows a MoM that was started by hand.
func (c Conf) IsMoM() bool {
	h := Home(c.MoMHome)
	return Exists(h.Priv()) && (!c.NoMoM || Exists(h.Priv("mom.lock")))
}

// ParseSettings reads NAME=VALUE lines, as in pbs.conf and in a MoM's record of a hook.
func ParseSettings(content string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(strings.TrimPrefix(content, "\ufeff")) {
		if name, value, ok := strings.Cut(line, "="); ok {
			values[strings.TrimSpace(name)] = strings.Trim(value, " \t\r\n\"'")
		}
	}
	return values
}

// ReadText returns a configuration file, or nothing if it cannot be read.
func ReadText(path string) string {
	data, _ := files.Read(path, FileLimit)
	return string(data)
}

func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Resources names what gpulease defines on the server. Its value is the consumable's name.
type Resources string

func (r Resources) Count() string { return string(r) }

func (r Resources) Memory() string { return string(r) + "_mem" }

func (r Resources) Model() string { return string(r) + "_type" }

func (r Resources) Capability() string { return string(r) + "_cc" }

func (r Resources) State() string { return string(r) + "_state" }

// IsJobID accepts 12.server and 12[3].server.
func IsJobID(id string) bool {
	return id != "" && id[0] >= '0' && id[0] <= '9' && len(id) < 240 && !strings.ContainsAny(id, "/ \t\r\n\x00")
}

func IsSubjob(id string) bool { return strings.Contains(id, "[") }

func Number(s string) int {
	n, _ := strconv.Atoi(s)
	return n
}

func SortedSet(list []string, more ...string) []string {
	return slices.Compact(slices.Sorted(slices.Values(append(list, more...))))
}
