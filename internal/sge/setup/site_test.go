package setup

import (
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
)

// testSite makes a site from lines of the form "OBJECT NAME VALUE". It begins as node1, with two GPUs and
// in the group @gpus, and node2, with none, both in all.q. A queue that is not named all.q has node1 only.
func testSite(lines ...string) site {
	at := site{
		names: client.ComplexNames("gpu"), product: "SGE 8.1.9",
		environments: map[string]client.Settings{}, checkpoints: map[string]client.Settings{}, scripts: map[string]script{},
		queues: []queue{{name: "all.q", hosts: []string{"node1", "node2"}, chosen: true,
			settings: client.Settings{{Name: "slots", Value: "16"}}}},
	}
	for i, name := range at.queues[0].hosts {
		report := hostReport{up: true, reporting: true, total: 2 - 2*i}
		for index := range report.total {
			report.GPUs = append(report.GPUs, status.Brief{Label: strconv.Itoa(index), Model: "T10"})
		}
		at.hosts = append(at.hosts, execHost{name: name, report: report, isSubmit: true, config: config.Default()})
	}
	at.hosts[0].groups = []string{"@gpus"}
	for _, line := range lines {
		object, rest, _ := strings.Cut(line, " ")
		name, value, _ := strings.Cut(rest, " ")
		at.set(object, name, value)
	}
	for i, h := range at.hosts {
		at.hosts[i].queues = slices.DeleteFunc(slices.Clone(at.queues), func(q queue) bool { return !q.reaches(h.name) })
	}
	return at.leaveOut()
}

func (at *site) set(object, name, value string) {
	switch object {
	case "product":
		at.product = name + " " + value
	case "systemd":
		at.hasSystemd = true
	case "private":
		at.privatePath = name
	case "complex":
		at.complexes = at.complexes.With(name, strings.Fields(name+" "+value))
	case "global":
		at.global = at.global.With(name, value)
	case "pe":
		at.environments["pe"] = at.environments["pe"].With(name, value)
	case "ckpt":
		at.checkpoints["ckpt"] = at.checkpoints["ckpt"].With(name, value)
	case "script":
		at.scripts[name] = judgeScript([]rival.Source{{Path: name, Code: value}}, at.names)
	case "node1", "node2":
		h := &at.hosts[object[4]-'1']
		switch name {
		case "complex_values":
			h.capacities = client.ParsePairs(value)
		case "load_values":
			h.load = client.ParsePairs(value)
		case "slot_queues":
			h.config.SGE.SlotQueues = parseList(value)
		case "cpu_nice":
			h.config.Job.CPUNice.Value = int(amount(value))
		case "confined":
			h.config.Confine.Enabled = true
		case "barred":
			h.isSubmit = false
		case "down":
			h.report = hostReport{}
		default:
			h.local = h.local.With(name, value)
		}
	default:
		i := slices.IndexFunc(at.queues, func(q queue) bool { return q.name == object })
		if i < 0 {
			i = len(at.queues)
			at.queues = append(at.queues, queue{name: object, hosts: []string{"node1"}, chosen: object != "other.q"})
		}
		at.queues[i].settings = at.queues[i].settings.With(name, value)
	}
}
