package cluster

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/install"
)

// Sensor is the real load sensor, with the test in the execd's place.
type Sensor struct {
	Host     string
	PID      int
	in       *Installation
	requests io.Writer
	pipe     *os.File
	answers  *bufio.Reader
}

// StartSensor runs an installation's sensor until the test ends.
func StartSensor(in *Installation) *Sensor {
	in.Check(os.MkdirAll(in.Path("execd/active_jobs"), 0o755))
	pipe, out, err := os.Pipe()
	in.Check(err)
	defer out.Close()
	cmd := exec.Command(in.Libexec("loadsensor"))
	cmd.Dir, cmd.Env, cmd.Stdout = in.Path("execd"), []string{}, out
	requests, err := cmd.StdinPipe()
	in.Check(err)
	in.Check(cmd.Start())
	in.T.Cleanup(func() {
		defer pipe.Close()
		fmt.Fprintln(requests, "quit")
		in.Check(cmd.Wait())
	})
	return &Sensor{Host: install.Host(), PID: cmd.Process.Pid, in: in, requests: requests, pipe: pipe, answers: bufio.NewReader(pipe)}
}

// Ask returns one report, which must keep to the protocol.
func (s *Sensor) Ask() (report string) {
	fmt.Fprintln(s.requests)
	s.in.Check(s.pipe.SetReadDeadline(time.Now().Add(patience)))
	for !strings.HasSuffix(report, "\nend\n") {
		line, err := s.answers.ReadString('\n')
		s.in.Check(err)
		report += line
	}
	if !strings.HasPrefix(report, "begin\n") {
		s.in.T.Fatalf("this report would hang an execd: %q", report)
	}
	return report
}

// ResidentMiB is the sensor's resident memory.
func (s *Sensor) ResidentMiB() float64 {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", s.PID))
	s.in.Check(err)
	var size, resident int
	_, err = fmt.Sscan(string(data), &size, &resident)
	s.in.Check(err)
	return float64(resident*os.Getpagesize()) / (1 << 20)
}
