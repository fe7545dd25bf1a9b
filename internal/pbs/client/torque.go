package client

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// HomeVariable names TORQUE's home where that is in none of the usual places.
const HomeVariable = "PBS_HOME"

// findTorqueHome returns nothing on a host without TORQUE.
func findTorqueHome() Home {
	homes := []Home{Home(os.Getenv(HomeVariable)), Home(filepath.Dir(filepath.Dir(os.Getenv("PBS_NODEFILE"))))}
	for _, h := range append(homes, "/var/spool/torque", "/var/lib/torque", "/var/spool/pbs", "/var/spool/PBS") {
		// Only PBS's home has a file pbs_version.
		if filepath.IsAbs(string(h)) && (h.namesTorqueServer() || Exists(h.Priv()) && !Exists(h.Path("pbs_version"))) {
			return h
		}
	}
	return ""
}

func (h Home) namesTorqueServer() bool { return Exists(h.Path("server_name")) }

// torqueConf looks for the commands beside the running MoM first, since a script gets a short PATH.
func torqueConf(h Home) Conf {
	var dirs []string
	pid, _, _ := strings.Cut(ReadText(h.Priv("mom.lock")), "\n")
	if mom, err := os.Readlink("/proc/" + strconv.Itoa(Number(pid)) + "/exe"); err == nil && filepath.Base(mom) == "pbs_mom" {
		dirs = append(dirs, filepath.Join(mom, "../../bin"))
	}
	dirs = append(dirs, filepath.SplitList(os.Getenv("PATH"))...)
	c := Conf{Dialect: TORQUE, Home: string(h), MoMHome: h, Bin: "/usr/local/bin"} // where TORQUE installs them by default
	if path, err := run.Find("qsub", append(dirs, "/opt/torque/bin")...); err == nil {
		c.Bin = filepath.Dir(path)
	}
	return c
}

// Grant is one GPU that TORQUE has given to a job.
type Grant struct{ Node, Index string }

// ParseGrants reads a GPU file, whose lines are like node1-gpu0, or an exec_gpus, such as node1-gpu/0+node2-gpu/1.
func ParseGrants(content string) (grants []Grant) {
	for entry := range strings.FieldsSeq(strings.ReplaceAll(content, "+", " ")) {
		if i := strings.LastIndex(entry, "-gpu"); i > 0 {
			grants = append(grants, Grant{entry[:i], strings.TrimPrefix(entry[i+len("-gpu"):], "/")})
		}
	}
	return grants
}

// GrantedOn returns the indices that a job has on a node.
func GrantedOn(grants []Grant, node string) (indices []string) {
	for _, g := range grants {
		if SameNode(g.Node, node) {
			indices = append(indices, g.Index)
		}
	}
	return SortedSet(indices)
}

// SameNode compares two names, of which one may lack its domain.
func SameNode(a, b string) bool {
	if strings.Contains(a, ".") && strings.Contains(b, ".") {
		return strings.EqualFold(a, b)
	}
	return install.ShortHost(a) == install.ShortHost(b)
}

// NodeAt returns the node with a number, as in PBS_NODENUM, or nothing. It reads an exec_host or a node file.
func NodeAt(hosts string, number int) string {
	entries := strings.Fields(strings.ReplaceAll(hosts, "+", " "))
	for i, entry := range entries {
		entries[i] = hostOf(entry)
	}
	entries = slices.Compact(entries)
	if number >= 0 && number < len(entries) {
		return entries[number]
	}
	return ""
}
