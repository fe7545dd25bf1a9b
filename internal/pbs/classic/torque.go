package classic

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// readTorqueJob reads the arguments of TORQUE's prologue, and its grant for this host.
func (s script) readTorqueJob(ctx context.Context) (facts jobFacts, err error) {
	if len(s.args) < 5 {
		return facts, fmt.Errorf("there is no %s, and the arguments are not TORQUE's; put PBS_CONF_FILE into pbs_environment",
			client.ConfFile())
	}
	id, limits := s.args[0], client.Split(s.args[4], ',')
	nodeFile := client.ReadText(s.Path("aux", id))
	facts.name, facts.spansHosts = s.args[3], s.sister || mom.SpansHosts(nodeFile)
	if len(s.args) > 6 {
		facts.accounting = ledger.Accounting{Queue: s.args[5], Account: s.args[6]}
	}
	if s.sister {
		facts.request, err = s.sisterRequest(ctx, limits)
		return facts, err
	}
	// The server's name for the node need not be the host's.
	node := cmp.Or(os.Getenv("PBS_MSHOST"), client.NodeAt(nodeFile, 0), install.Host())
	facts.request, err = torqueRequest(limits, client.ParseGrants(client.ReadText(s.Path("aux", id+"gpu"))), node, s.Names)
	return facts, err
}

func nodesOf(limits []string) string {
	return cmp.Or(client.ValueOf(limits, "neednodes"), client.ValueOf(limits, "nodes"))
}

// torqueRequest follows TORQUE's grant where it has made one. Else it reads the limits: "gpu=2" or "nodes=1:ppn=2:gpus=2".
func torqueRequest(limits []string, grants []client.Grant, node string, r place.Resources) (place.Request, error) {
	firstNode := client.Split(client.Split(nodesOf(limits), '+')[0], ':')
	count, err := client.ParseCount(cmp.Or(client.ValueOf(firstNode, "gpus"), client.ValueOf(limits, r.Count()),
		client.ValueOf(limits, "gpus")))
	granted := client.GrantedOn(grants, node)
	switch {
	case len(granted) > 0:
		return place.Request{Count: len(granted), Only: granted}, nil
	case len(grants) > 0 && client.Number(client.ValueOf(firstNode, "gpus")) > 0 && !strings.Contains(nodesOf(limits), "+"):
		return place.Request{}, fmt.Errorf("%w: its GPUs are on %s, but this node is taken for %s", mom.ErrRequest, grants[0].Node, node)
	case len(grants) > 0:
		return place.Request{}, nil
	case err != nil:
		return place.Request{}, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	if generic := genericGPUs(limits, r); count == 0 && generic > 0 {
		return place.Request{}, fmt.Errorf("%w: TORQUE grants no GPU for -l gpus=%d or -l gres=; write -l nodes=1:gpus=%[2]d",
			mom.ErrRequest, generic)
	}
	return place.Request{Count: count}, nil
}

// genericGPUs reads "gres=gpus:2", which is what qsub makes of -l gpus=2.
func genericGPUs(limits []string, r place.Resources) int {
	isSeparator := func(c rune) bool { return strings.ContainsRune("%+;", c) }
	for entry := range strings.FieldsFuncSeq(client.ValueOf(limits, "gres"), isSeparator) {
		name, count, _ := strings.Cut(entry, ":")
		if slices.Contains([]string{"gpu", "gpus", r.Count()}, strings.ToLower(name)) {
			return client.Number(cmp.Or(count, "1"))
		}
	}
	return 0
}

// sisterRequest asks the server, since only a job's first host has its GPU file.
func (s script) sisterRequest(ctx context.Context, limits []string) (place.Request, error) {
	if !strings.Contains(nodesOf(limits), "gpus=") {
		return place.Request{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*mom.ServerPatience)
	defer cancel()
	values, err := s.qstat(ctx)
	if err != nil {
		return place.Request{}, fmt.Errorf("%w; run gpulease doctor on %s", err, install.Host())
	}
	node := install.Host()
	if number := client.Number(os.Getenv("PBS_NODENUM")); number > 0 {
		node = client.NodeAt(values["exec_host"], number)
	}
	isListed := slices.ContainsFunc(strings.Split(values["exec_host"], "+"), func(entry string) bool {
		return client.SameNode(client.NodeAt(entry, 0), node)
	})
	if node == "" || !isListed || values["exec_gpus"] == "" {
		return place.Request{}, fmt.Errorf("qstat -f shows no GPUs for it, or this node is not among %q",
			text.Cut(values["exec_host"], 80))
	}
	granted := client.GrantedOn(client.ParseGrants(values["exec_gpus"]), node)
	return place.Request{Count: len(granted), Only: granted}, nil
}

// awaitTorque follows a refusal. TORQUE takes no count from a host, and gives a requeued job the same GPU again.
// So the job waits, which also keeps other jobs off that GPU. On a sister it cannot, since the whole MoM would.
func (s script) awaitTorque(ctx context.Context, job hook.Job, refusal error) (l ledger.Lease, err error) {
	err = refusal
	if !s.sister && mom.IsShortage(err) {
		fmt.Fprintln(s.Log, "gpulease:", text.Plain(fmt.Sprintf("job %s waits on %s: %v", job.Job, s.Store.Host, err)))
		s.alter(commentOption("waits", err)...)
		l, err = s.AwaitGPUs(ctx, job, err, time.Now().Add(mom.ScriptAlarm(s.Conf)))
	}
	if err == nil {
		s.alter("-W", "comment=gpulease: started after a wait for its GPUs")
	}
	return l, err
}
