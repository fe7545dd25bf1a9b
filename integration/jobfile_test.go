package integration

import (
	"encoding/xml"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

func TestTheJobFileAgreesWithQstat(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 64})
	c.Root().MustSh(`qconf -sc | awk '$1 == "gpu" { $2 = "g" } 1' >c; qconf -Mc c; qconf -mattr queue slots 99 all.q`)
	// Text that reads like a request in the file: the name, a type, and the double 4.
	const lure = `$'gpu\x01\x01\x01\x014\x40\x10'`
	for _, options := range []string{
		"", "-l gpu=1", "-l g=2", "-l gpu", "-l gpu=1.0", "-l gpu=1.5", "-l gpu=0x2", "-l gpu=02", "-l gpu=1 -l gpu=3",
		"-l h_rt=600,gpu=2,arch=lx*", "-soft -l arch=gpu -hard -l gpu=1", "-l gpu=1,gpu_mem=1G,gpu_type='T*|A*'", "-pe smp 3 -l gpu=1",
		"-t 7-7 -l gpu=1", "-N gpu -A gpu -ac gpu=4 -v gpu=4", "-V -v X=" + lure + " -l gpu=1", "-q all.q -cwd -j y -m n -notify -r y -p -5 -hold_jid 999",
		"-binding linear:1 -S /bin/sh -o /dev/null -M a@b,c@d -l gpu=1",
	} {
		job, _, _ := strings.Cut(strings.TrimSpace(c.Alice().MustSh("qsub -terse "+options+" "+c.Work()+" until end "+lure)), ".")
		c.Write("options."+job, options)
	}
	c.Await("all to start", func() bool { return len(c.Starts("")) == 18 })
	for _, start := range c.Starts("") {
		id, task, _ := strings.Cut(start.Job, ".")
		var want struct {
			Name     string `xml:"djob_info>element>JB_job_name"`
			Owner    string `xml:"djob_info>element>JB_owner"`
			UID      int    `xml:"djob_info>element>JB_uid"`
			Time     int64  `xml:"djob_info>element>JB_submission_time"`
			Requests []struct {
				Name       string  `xml:"CE_name"`
				Text       string  `xml:"CE_stringval"`
				Amount     float64 `xml:"CE_doubleval"`
				Type       int     `xml:"CE_valtype"`
				Consumable int     `xml:"CE_consumable"`
				Scope      int     `xml:"-"`
			} `xml:"djob_info>element>JB_hard_resource_list>qstat_l_requests"`
		}
		c.Check(xml.Unmarshal([]byte(c.Root().MustSh("qstat -xml -j "+id+` | tr -d '\001-\010\020'`)), &want))
		number, _ := strconv.ParseInt(id, 10, 64)
		taskNumber, _ := strconv.ParseInt(task, 10, 64)
		got, err := jobfile.Read(c.Spool("node1"), number, taskNumber)
		c.Check(err)
		equal(t, "qsub "+c.Read("options."+id), fmt.Sprint(got.Name, got.Owner, got.UID, got.Submitted.Unix(), got.Requests),
			fmt.Sprint(want.Name, want.Owner, want.UID, want.Time, want.Requests))
	}
	c.Signal("end")
	c.AssertClean()
}

func TestTheQmasterIsAskedOnlyForAnUnknownJobFile(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4, Per: "slot"})
	// The qmaster answers no client on a host that is neither a submit nor an admin host.
	c.Root().MustSh("qconf -ds node1; qconf -dh node1")
	expectCounts(t, c, map[string]int{"-l gpu=2": 2, "": 0})

	spoil := c.Write("spoil", "#!/bin/sh\nfor file in "+c.Spool("node1", "jobs/00/0000")+"/*; do echo >>$file; done\nexec "+c.Libexec("launch")+" prolog\n")
	c.Root().Must("qconf", "-mattr", "queue", "prolog", "root@"+spoil, "all.q")
	job := c.Alice().Qsub("-l", "gpu=1", c.Work(), "0", "\x01\xff<")
	c.Await("the refusal", func() bool { return strings.Contains(c.Alice().Log(job), "its request cannot be read") })
	contains(t, c.Alice().Log(job), "qconf -as node1")
	equal(t, "starts with an unknown request", len(c.Starts(job)), 0)

	c.Root().MustSh("qconf -as node1")
	equal(t, "GPUs by qstat", c.Started(job).Visible, "0")
	expectCounts(t, c, map[string]int{"-l gpu=0.5 -pe smp 4": 2, "": 0, "-t 3-3 -l gpu,h_vmem=300M": 1})
}
