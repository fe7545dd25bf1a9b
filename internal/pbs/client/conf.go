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

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// FileLimit bounds each of PBS's configuration files.
const FileLimit = 4 << 20

// ErrAbsent is returned on a host where no PBS is configured.
var ErrAbsent = errors.New("PBS is not configured on this host")

// Dialect is a kind of PBS.
type Dialect string

// The dialects.
const (
	PBS    Dialect = "PBS" // PBS Professional and OpenPBS
	TORQUE Dialect = "TORQUE"
)

// Conf is how PBS or TORQUE is installed on this host.
type Conf struct {
	Dialect   Dialect
	Bin, Home string
	MoMHome   Home
	NodeName  string // of the natural vnode, where that is not the host's name
	// NoServer and NoMoM are set where pbs.conf says that this host does not start one.
	NoServer, NoMoM bool
}

// ReadConf finds this host's dialect and its directories.
func ReadConf() (Conf, error) { return ReadConfOf("") }

// ReadConfOf is ReadConf for a script, which may know its MoM's home. Nothing else decides on the dialect.
func ReadConfOf(home Home) (Conf, error) {
	if home != "" && home.namesTorqueServer() {
		return torqueConf(home), nil
	}
	c, err := readPBSConf()
	switch {
	case err == nil:
		c.MoMHome = cmp.Or(home, c.MoMHome)
		return c, nil
	case home == "":
		home = findTorqueHome()
	case !errors.Is(err, ErrAbsent):
		return c, err
	}
	if home == "" {
		return c, err
	}
	return torqueConf(home), nil
}

// ConfFile is the path of pbs.conf.
func ConfFile() string { return cmp.Or(os.Getenv("PBS_CONF_FILE"), "/etc/pbs.conf") }

func readPBSConf() (Conf, error) {
	data, err := files.Read(ConfFile(), FileLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return Conf{}, fmt.Errorf("%w: there is no %s; set PBS_CONF_FILE if it is elsewhere, or %s to TORQUE's home",
			ErrAbsent, ConfFile(), HomeVariable)
	}
	if err != nil {
		return Conf{}, err
	}
	values := ParseSettings(string(data))
	if !filepath.IsAbs(values["PBS_EXEC"]) {
		return Conf{}, fmt.Errorf("%s names no PBS_EXEC; add that line", ConfFile())
	}
	return Conf{
		Dialect: PBS, Bin: filepath.Join(values["PBS_EXEC"], "bin"), Home: values["PBS_HOME"],
		MoMHome: Home(cmp.Or(values["PBS_MOM_HOME"], values["PBS_HOME"])), NodeName: values["PBS_MOM_NODE_NAME"],
		NoServer: values["PBS_START_SERVER"] == "0", NoMoM: values["PBS_START_MOM"] == "0",
	}, nil
}

// Node is the name of this host's natural vnode.
func (c Conf) Node() string { return cmp.Or(c.NodeName, install.Host()) }

// GPURequest is qsub's option for a number of GPUs on one host.
func (c Conf) GPURequest(r place.Resources, count int) string {
	if c.Dialect == TORQUE {
		return fmt.Sprintf("-l nodes=1:gpus=%d", count)
	}
	return fmt.Sprintf("-l %s=%d", r, count)
}

// SchedConfig is the path of the default scheduler's configuration.
func (c Conf) SchedConfig() string { return filepath.Join(c.Home, "sched_priv/sched_config") }

// Privileged reports whether this user may read PBS's private directories.
func (c Conf) Privileged() bool {
	info, err := os.Stat(c.Home)
	return os.Geteuid() == 0 || err == nil && files.Owner(info) == os.Geteuid()
}

// IsServer reports whether PBS's server and scheduler run here.
func (c Conf) IsServer() bool { return c.Dialect == PBS && !c.NoServer && Exists(c.SchedConfig()) }

// IsMoM also knows a MoM that was started by hand.
func (c Conf) IsMoM() bool {
	return Exists(c.MoMHome.Priv()) && (!c.NoMoM || Exists(c.MoMHome.Priv("mom.lock")))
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

// Exists is true for a dangling link too.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// IsJobID accepts 12.server and 12[3].server.
func IsJobID(id string) bool {
	return id != "" && id[0] >= '0' && id[0] <= '9' && len(id) < 240 && !strings.ContainsAny(id, "/ \t\r\n\x00")
}

// IsSubjob reports whether an id is of an array.
func IsSubjob(id string) bool { return strings.Contains(id, "[") }

// RecordOf names the job that has a job's attributes. Under PBS a subjob's are its array's: 12[].server for 12[3].server.
func (c Conf) RecordOf(id string) string {
	number, rest, isSubjob := strings.Cut(id, "[")
	if !isSubjob || c.Dialect == TORQUE {
		return id
	}
	_, server, _ := strings.Cut(rest, "]")
	return number + "[]" + server
}

// IsReservation reports whether a queue is one that PBS has made for a reservation, such as R12.
func IsReservation(queue string) bool {
	return len(queue) > 1 && strings.Contains("RSM", queue[:1]) && strings.Trim(queue[1:], "0123456789") == ""
}

// Number is 0 for what is no number.
func Number(s string) int {
	n, _ := strconv.Atoi(s)
	return n
}

// SortedSet joins names, and keeps one of each.
func SortedSet(list []string, more ...string) []string {
	return slices.Compact(slices.Sorted(slices.Values(append(list, more...))))
}
