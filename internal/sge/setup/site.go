package setup

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// site is what the survey found: the part of a cluster that concerns the chosen queues.
// Set-up and doctor decide on these values alone.
type site struct {
	names            client.Names
	product          string // such as "SGE 8.1.9"
	hasSystemd       bool   // on the host of the survey
	complexes        client.Complexes
	global           client.Settings // the cluster's configuration
	globalCapacities client.Settings
	queues           []queue                    // all of them
	hosts            []execHost                 // of the chosen queues
	leftOut          []execHost                 // their other hosts; see leaveOut
	environments     map[string]client.Settings // parallel environments, by name
	checkpoints      map[string]client.Settings // checkpoint environments, by name
	scripts          map[string]script          // by the command that a setting names
	quota            map[string]string          // the limits in our resource quota set, by host
	jsv              jsvFiles
	privatePath      string // the part of our starter's path that ordinary users cannot use here
}

func (at site) resource() client.ComplexEntry { return at.complexes.Find(at.names.GPU) }
func (at site) isForced() bool                { return at.resource().Requestable() == "FORCED" }
func (at site) isMapped() bool                { return at.resource().Type() == client.MapType }

// leaveOut sets aside the hosts that count no GPUs, where the resource is FORCED or has a default.
// There, even a load value of 0 would keep ordinary jobs away, and the prolog would want a GPU for each.
func (at site) leaveOut() site {
	if !at.isForced() && at.resource().ByDefault().Amount == 0 {
		return at
	}
	all := at.hosts
	at.hosts = nil
	for _, h := range all {
		if h.counts(at.names.GPU) {
			at.hosts = append(at.hosts, h)
		} else {
			at.leftOut = append(at.leftOut, h)
		}
	}
	return at
}

// withLeftOut takes back leaveOut.
func (at site) withLeftOut() site {
	at.hosts, at.leftOut = slices.Concat(at.hosts, at.leftOut), nil
	return at
}

func (at site) isLeftOut(host string) bool {
	return slices.ContainsFunc(at.leftOut, func(h execHost) bool { return h.is(host) })
}

func (at site) chosenQueues() []queue {
	return slices.DeleteFunc(slices.Clone(at.queues), func(q queue) bool { return !q.chosen })
}

func (at site) hostsOf(q queue) []execHost {
	return slices.DeleteFunc(slices.Clone(at.hosts), func(h execHost) bool { return !q.reaches(h.name) })
}

// queue is a cluster queue.
type queue struct {
	name     string
	settings client.Settings
	hosts    []string // sorted
	chosen   bool     // named to set-up; for doctor, managed
}

func (q queue) overrides(name string) client.Settings { return parseOverrides(q.settings.Get(name)) }

func (q queue) reaches(host string) bool {
	_, found := slices.BinarySearch(q.hosts, host)
	return found
}

// isManaged reports whether the queue runs our prolog on any host.
func (q queue) isManaged() bool {
	return slices.ContainsFunc(q.overrides("prolog"), func(s client.Setting) bool { return isOurHook(s.Value) })
}

// at names the queue in a scope: all hosts, a host or a host group.
func (q queue) at(scope string) string { return strings.TrimSuffix(q.name+"@"+scope, "@") }

// execHost is what the qmaster knows of an execution host.
type execHost struct {
	name       string
	capacities client.Settings // complex_values
	load       client.Settings // load_values
	local      client.Settings // its own configuration; nil if it has none
	groups     []string        // its host groups, of those that a queue's settings name
	queues     []queue         // every queue that reaches it
	isSubmit   bool
	isAdmin    bool
	config     config.Config // gpulease's, as our own copy of the file gives it for this host
	report     hostReport
}

// configured is a value of the Grid Engine configuration as it holds on the host.
func (h execHost) configured(global client.Settings, name string) string {
	return cmp.Or(h.local.Get(name), global.Get(name))
}

// isBarred reports whether the qmaster answers no command on the host.
func (h execHost) isBarred() bool { return !h.isSubmit && !h.isAdmin }

func (h execHost) is(scope string) bool { return install.ShortHost(scope) == install.ShortHost(h.name) }

// resolve picks the value that holds on the host: its own, a group's, or that for all.
func (h execHost) resolve(overrides client.Settings) string {
	value := overrides.Get("")
	for _, s := range overrides {
		if h.is(s.Name) {
			return s.Value
		}
		if slices.Contains(h.groups, s.Name) {
			value = s.Value
		}
	}
	return value
}

// setting is a queue's setting on the host.
func (h execHost) setting(q queue, name string) string { return h.resolve(q.overrides(name)) }

// queueValue is a complex's value in a queue on the host, or "".
func (h execHost) queueValue(q queue, name string) string {
	return client.ParsePairs(h.setting(q, "complex_values")).Get(name)
}

// queuesWith lists the queues that give a complex a value on the host.
func (h execHost) queuesWith(name string) []queue {
	return slices.DeleteFunc(slices.Clone(h.queues), func(q queue) bool { return h.queueValue(q, name) == "" })
}

// counts reports whether the host, or a queue on it, gives a complex any value.
func (h execHost) counts(name string) bool {
	return h.capacities.Get(name) != "" || len(h.queuesWith(name)) > 0
}

// offers reports whether the host, or a queue on it, gives a complex a value other than 0.
func (h execHost) offers(name string) bool {
	return isPositive(h.capacities.Get(name)) || slices.ContainsFunc(h.queues, func(q queue) bool {
		return isPositive(h.queueValue(q, name))
	})
}

// isNew reports whether no queue runs our prolog on the host yet.
func (h execHost) isNew() bool {
	return !slices.ContainsFunc(h.queues, func(q queue) bool { return isOurHook(h.setting(q, "prolog")) })
}

func (h execHost) isSlotQueue(q queue) bool { return h.config.SGE.IsSlotQueue(q.name) }

// slots is how many slots a queue can fill on the host.
func (h execHost) slots(q queue) float64 {
	slots := amount(h.setting(q, "slots"))
	if limit := h.capacities.Get("slots"); limit != "" {
		return min(slots, amount(limit))
	}
	return slots
}

// limitsSlots reports whether all queues together can fill no more slots than the host has GPUs.
func (h execHost) limitsSlots() bool {
	limit := h.capacities.Get("slots")
	return limit != "" && amount(limit) <= float64(h.report.total)
}

func (h execHost) sensors(global client.Settings) []string {
	return parseList(h.configured(global, "load_sensor"))
}

// hasOldLauncher reports whether a host's sensor is of a release whose launcher is a shell script.
func (h execHost) hasOldLauncher(n client.Names) bool {
	return h.load.Get(n.State) != "" && h.load.Get(n.Launcher) == ""
}

func isOurSensor(path string) bool { return client.IsOurs(path, "loadsensor") }

func isOurHook(setting string) bool {
	_, ours := client.ParseHookLine(setting)
	return ours
}

// amount reads a capacity. A resource map lists its ids after the number.
func amount(value string) float64 {
	number, _, _ := strings.Cut(value, "(")
	n, _ := strconv.ParseFloat(number, 64)
	return n
}

func isPositive(value string) bool { return amount(value) > 0 || strings.EqualFold(value, "true") }
