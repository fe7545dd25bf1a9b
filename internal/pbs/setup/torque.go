package setup

import (
	"context"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/why"
)

const torqueFix = "on this host, run: gpulease setup pbs --apply"

// torque is the doctor's part for a host under TORQUE.
func (x examination) torque(ctx context.Context) {
	x.OK("TORQUE", fmt.Sprintf("its home is %s, and jobs ask with qsub %s", x.conf.Home, x.conf.GPURequest(x.names, 1)))
	if !x.conf.IsMoM() {
		return
	}
	if !x.conf.Privileged() {
		x.Warn("TORQUE scripts", "only root can see them", "run gpulease doctor as root")
		return
	}
	x.scripts(torqueFix)
	checkScripts(x.Findings, x.conf)
	checkTorqueRights(ctx, x.Findings, x.conf)
	x.torqueGPUs(ctx)
}

// torqueGPUs finds the GPUs that TORQUE grants although no job can have them. It grants the indices below the node's count.
func (x examination) torqueGPUs(ctx context.Context) {
	m, err := mom.Open(x.conf)
	if err != nil {
		return
	}
	view, _, err := m.View(ctx)
	if err != nil || len(view) == 0 {
		return // the host's own checks tell of that
	}
	has := view[len(view)-1].Index + 1
	node, granted := "NODE", has
	nodes, _ := x.conf.Vnodes(ctx)
	if i := slices.IndexFunc(nodes, func(n client.Record) bool { return client.SameNode(n.Name, install.Host()) }); i >= 0 {
		node, granted = nodes[i].Name, client.Number(nodes[i].Values["gpus"])
	}
	if granted > has {
		x.Fault("TORQUE GPUs", fmt.Sprintf("it grants %d GPUs here, but the host has %d", granted, has),
			fmt.Sprintf("qmgr -c 'set node %s gpus=%d'", node, has))
	}
	for _, u := range view {
		if u.Fault != "" && u.Index < granted {
			x.Fault("TORQUE GPUs", fmt.Sprintf("it still grants GPU %s, and the job that gets it waits (%s)", u.Label(), u.Fault),
				"put the GPU back into service, or take the node out: pbsnodes -o "+node)
		}
	}
}

// checkTorqueRights finds whether the scripts may read a job's grant, and say in qstat why it waits.
func checkTorqueRights(ctx context.Context, f *doctor.Findings, c client.Conf) {
	const topic = "TORQUE server"
	host, _ := os.Hostname()
	fix := "on the server, run: qmgr -c 'set server operators += root@" + host + "'"
	settings, err := c.Call(ctx, "qmgr", "-c", "print server")
	switch {
	case err != nil:
		f.Warn(topic, "it does not answer, and GPU jobs across hosts cannot start without it: "+err.Error(),
			"start it, and install TORQUE's commands on this host")
	case isTorqueOperator(settings, host) || client.Exists(c.MoMHome.Path("server_priv/serverdb")):
		f.OK(topic, "root on this host is an operator")
	case strings.Contains(settings, "query_other_jobs = True"):
		f.Warn(topic, "root on this host is no operator, so qstat cannot show why a job waits for its GPU", fix)
	default:
		f.Fault(topic, "root on this host may not look at jobs, so GPU jobs across hosts could not start", fix)
	}
}

func isTorqueOperator(settings, host string) bool {
	entry := regexp.MustCompile(`(?m)^set server (?:operators|managers) \+?= root@(\S+)`)
	for _, match := range entry.FindAllStringSubmatch(settings, -1) {
		if matches, _ := path.Match(match[1], host); matches || client.SameNode(match[1], host) {
			return true
		}
	}
	return false
}

// torqueHosts shows what TORQUE has granted, since no host can publish more there.
func torqueHosts(nodes, jobs client.Records) (hosts []why.Host) {
	holders := map[client.Grant]client.Record{}
	for _, job := range jobs {
		if strings.ContainsAny(job.Values["job_state"], "RES") {
			for _, grant := range client.ParseGrants(job.Values["exec_gpus"]) {
				holders[grant] = job
			}
		}
	}
	for _, n := range nodes {
		host := status.Host{Name: n.Name}
		if state := outOfService(n); state != "" {
			host.Problem = "TORQUE has it as " + state
		}
		for i := range min(client.Number(n.Values["gpus"]), client.CountLimit) {
			g := status.Brief{Label: strconv.Itoa(i), State: gpu.Free, Reason: "as far as TORQUE knows"}
			if job, held := holders[client.Grant{Node: n.Name, Index: g.Label}]; held {
				g.State, g.Job, g.User, g.Reason = gpu.Leased, job.Name, job.Owner(), ""
			}
			host.GPUs = append(host.GPUs, g)
		}
		if len(host.GPUs) > 0 {
			hosts = append(hosts, why.Host{Host: host})
		}
	}
	return hosts
}
