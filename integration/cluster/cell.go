package cluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/status"
)

// Options describes a cell.
type Options struct {
	Hosts    int    // node1 to nodeN; 1 if zero
	GPUs     int    // on each host
	Settings string // see Configure
	// Bare leaves out `gpulease setup sge`. Per is its --per.
	Bare bool
	Per  string
}

// Cell is a running Grid Engine with the queue all.q, of 16 slots a host, and the parallel
// environments smp (one host) and mpi (round robin). Every host is a submit host.
// The users are alice and bob; without root, both are the user who runs the test.
type Cell struct {
	*Installation
	Hosts []string
}

// Shell runs commands on one host as one user.
type Shell struct {
	cell       *Cell
	host, user string
}

// IsOCS reports whether cells are made from the Open Cluster Scheduler in $GPULEASE_OCS, and not from Debian's packages.
func IsOCS() bool { return os.Getenv("GPULEASE_OCS") != "" }

func script() string {
	if IsOCS() {
		return filepath.Join(Checkout(), "integration", "ocs", "cell.sh")
	}
	return filepath.Join(Checkout(), "demo", "cell")
}

// NeedRoot skips a test that needs several users or root's rights. In CI it fails instead.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "this test needs root")
	}
}

// Missing skips a test for want of something. In CI it fails instead.
func Missing(t testing.TB, why string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// StartCell starts a cell, which ends with the test, or with the test's process.
func StartCell(t testing.TB, o Options) *Cell {
	t.Helper()
	if out, err := Exec(script(), "check"); err != nil {
		Missing(t, "no Grid Engine: "+out)
	}
	c := &Cell{Installation: Install(t, 0, o.Settings)}
	for i := range cmp.Or(o.Hosts, 1) {
		c.Hosts = append(c.Hosts, fmt.Sprint("node", i+1))
		c.SetGPUs(c.Hosts[i], GPUs(c.Hosts[i], o.GPUs))
	}
	c.SetGPUs("master", GPUs("master", 0))

	leash, held, err := os.Pipe()
	c.Check(err)
	defer leash.Close()
	t.Cleanup(func() {
		if t.Failed() {
			c.describe()
		}
		_, err := Exec(script(), "stop", c.Path("cell"))
		c.Check(cmp.Or(err, held.Close()))
	})
	start := exec.Command(script(), "start", c.Path("cell"), fmt.Sprint(len(c.Hosts)))
	start.Stdin, start.Env = leash, append(os.Environ(), "CELL_LEASH=1")
	if out, err := start.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, name := range []string{"gpulease", "qwrap"} {
		c.Check(os.Symlink(c.Bin(name), c.Path("cell/bin", name)))
	}
	productLines := "qsort_args NONE\n"
	if IsOCS() {
		productLines = "ign_sreq_on_mhost FALSE\nmaster_forks_slaves FALSE\ndaemon_forks_slaves FALSE\n"
	}
	for name, rule := range map[string]string{"smp": "$pe_slots", "mpi": "$round_robin"} {
		c.Root().Must("qconf", "-Ap", c.Write("pe", "pe_name "+name+"\nslots 999\nuser_lists NONE\nxuser_lists NONE\n"+
			"start_proc_args NONE\nstop_proc_args NONE\nallocation_rule "+rule+"\ncontrol_slaves TRUE\n"+
			"job_is_first_task FALSE\nurgency_slots min\naccounting_summary FALSE\n"+productLines))
	}
	c.Root().Must("qconf", "-mattr", "queue", "pe_list", "smp mpi", "all.q")
	if !o.Bare {
		c.Setup("--per", cmp.Or(o.Per, "job"))
	}
	return c
}

// describe logs what helps to understand a failure.
func (c *Cell) describe() {
	out, _ := c.Root().Sh(`qstat -f -u '*' -explain E | tail -n 40; qstat -j '*' | grep 'error reason' | tail; gpulease status --cluster
		grep -h '|[WEC]|' "$SGE_ROOT"/../spool/{execd/*,qmaster}/messages | grep -v 'main|master' | tail -n 5`)
	c.T.Log(out)
}

// Setup runs `gpulease setup sge --queue all.q --apply` with further arguments.
func (c *Cell) Setup(args ...string) string {
	c.T.Helper()
	return c.Root().Must("gpulease", append([]string{"setup", "sge", "--queue", "all.q", "--apply"}, args...)...)
}

// Root is root on the master host, a manager.
func (c *Cell) Root() Shell { return Shell{cell: c, host: "master"} }

// Alice is an ordinary user on the master host.
func (c *Cell) Alice() Shell { return c.Root().As("alice") }

// On is root on an execution host.
func (c *Cell) On(host string) Shell { return c.Root().On(host) }

// On is the same user on another host.
func (s Shell) On(host string) Shell { s.host = host; return s }

// As is another user on the same host.
func (s Shell) As(user string) Shell { s.user = user; return s }

// Home is the user's home directory, where jobs leave their logs, relative to the cell's Dir.
func (s Shell) Home() string {
	if os.Geteuid() != 0 {
		return "cell/home"
	}
	return filepath.Join("cell/home", s.user)
}

// Argv is the command line that runs a program in the cell, in the user's home directory.
func (s Shell) Argv(name string, args ...string) []string {
	return append([]string{script(), "run", s.cell.Path("cell"), "-h", s.host, "-u", s.user, name}, args...)
}

// Run runs a program and returns its standard output and error together.
func (s Shell) Run(name string, args ...string) (string, error) {
	argv := s.Argv(name, args...)
	return Exec(argv[0], argv[1:]...)
}

// Sh runs a line of shell.
func (s Shell) Sh(line string) (string, error) { return s.Run("bash", "-c", line) }

// Must is Run for a program that must succeed.
func (s Shell) Must(name string, args ...string) string {
	s.cell.T.Helper()
	out, err := s.Run(name, args...)
	if err != nil {
		s.cell.T.Fatalf("%s %q: %v", name, args, err)
	}
	return out
}

// MustSh is Sh for a line that must succeed.
func (s Shell) MustSh(line string) string {
	s.cell.T.Helper()
	return s.Must("bash", "-ec", line)
}

// Qsub submits a job and returns its number.
func (s Shell) Qsub(args ...string) string {
	s.cell.T.Helper()
	lines := strings.Fields(s.Must("qsub", append([]string{"-terse"}, args...)...))
	job, _, _ := strings.Cut(lines[len(lines)-1], ".")
	return job
}

// Qrsh starts a qrsh command line. Grid Engine runs qrsh's hooks on a terminal, and kills them
// there if it cannot become root.
func Qrsh() string {
	if os.Geteuid() != 0 {
		return "qrsh -now n -pty no"
	}
	return "qrsh -now n"
}

// Log returns the standard output and error of one of the user's jobs, or of all tasks of an array.
func (s Shell) Log(job string) (log string) {
	for _, pattern := range []string{"*.[oe]" + job, "*.[oe]" + job + ".*"} {
		paths, _ := filepath.Glob(s.cell.Path(s.Home(), pattern))
		for _, path := range paths {
			log += s.cell.Read(s.Home(), filepath.Base(path))
		}
	}
	return log
}

// AwaitEnd waits until the jobs have left the scheduler. With none named, it waits for all.
func (c *Cell) AwaitEnd(jobs ...string) {
	c.T.Helper()
	c.Await(fmt.Sprint("the end of jobs ", jobs), func() bool {
		for line := range strings.Lines(c.Root().Must("qstat", "-u", "*")) {
			f := strings.Fields(line)
			if len(f) < 5 || f[0] == "job-ID" || len(jobs) > 0 && !slices.Contains(jobs, f[0]) {
				continue
			}
			if strings.Contains(f[4], "E") {
				c.T.Fatalf("a job is in error: %s", line)
			}
			return false
		}
		return true
	})
}

// Status is `gpulease status --json` on a host.
func (c *Cell) Status(host string) (report status.Report) {
	c.T.Helper()
	c.Check(json.Unmarshal([]byte(c.On(host).Must("gpulease", "status", "--json")), &report))
	return report
}

// Ledger reads a host's ledger.
func (c *Cell) Ledger(host string) ledger.Ledger {
	c.T.Helper()
	ledger, err := ledger.Store{StateDir: c.Path("state", host)}.Read()
	c.Check(err)
	return ledger
}

// AssertClean waits for every job to end and every lease to go, and fails on a double
// assignment, a job in error or a queue in error.
func (c *Cell) AssertClean() {
	c.T.Helper()
	c.AwaitEnd()
	if doubles := c.Doubles(); doubles != "" {
		c.T.Errorf("GPUs were given out twice:\n%s", doubles)
	}
	if out, err := c.Root().Run("qselect", "-qs", "E"); err == nil {
		c.T.Errorf("queues are in error: %s", out)
	}
	for _, host := range c.Hosts {
		c.Await("the leases of "+host+" to go", func() bool {
			receipts, _ := filepath.Glob(c.Spool(host, "gpulease-lease-*"))
			return len(c.Ledger(host).Leases)+len(receipts) == 0 &&
				!slices.ContainsFunc(c.Status(host).GPUs, func(g status.GPU) bool { return g.State == gpu.Leased })
		})
	}
}

// Reason waits until qstat -j gives a reason for not starting a job that includes part.
func (c *Cell) Reason(job, part string) string {
	c.T.Helper()
	var out string
	c.Await(fmt.Sprintf("job %s to be refused with %q", job, part), func() bool {
		out = c.Root().Must("qstat", "-j", job)
		return strings.Contains(out, part)
	})
	return out
}

// AwaitLoad waits until the qmaster has a load value, such as "gpu=3", from a host.
func (c *Cell) AwaitLoad(host, value string) {
	c.T.Helper()
	c.Await(host+" to report "+value, func() bool {
		_, loads, _ := strings.Cut(c.Root().Must("env", "SGE_SINGLE_LINE=1", "qconf", "-se", host), "load_values")
		return slices.Contains(strings.FieldsFunc(loads, func(r rune) bool { return r == ',' || r == ' ' || r == '\n' }), value)
	})
}

// AwaitState waits until a GPU is in a state, and returns its line of the status.
func (c *Cell) AwaitState(host string, index int, state gpu.State) (g status.GPU) {
	c.T.Helper()
	c.Await(fmt.Sprintf("GPU %d of %s to be %s", index, host, state), func() bool {
		g = c.Status(host).GPUs[index]
		return g.State == state
	})
	return g
}

// Spool is the path of a file in an execd's spool directory.
func (c *Cell) Spool(host string, parts ...string) string {
	return c.Path(append([]string{"cell/spool/execd", host}, parts...)...)
}

// Syslog starts to collect the cell's system log, and returns a function that gives all of it so far.
func (c *Cell) Syslog() func() string {
	socket, err := net.ListenPacket("unixgram", c.Path("cell/syslog"))
	c.Check(err)
	c.T.Cleanup(func() { socket.Close() })
	var log atomic.Pointer[string]
	log.Store(new(""))
	go func() {
		for buffer := make([]byte, 8192); ; {
			n, _, err := socket.ReadFrom(buffer)
			if err != nil {
				return
			}
			log.Store(new(*log.Load() + string(buffer[:n])))
		}
	}()
	return func() string { return *log.Load() }
}
