package mom

import (
	"context"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
)

// Defined lists the resources that the server has defined, from the copy that it sends with the hooks.
// A hook fails if it sets any other.
func (m *Host) Defined() (names []string) {
	for line := range strings.Lines(client.ReadText(m.Priv("hooks", "resourcedef"))) {
		if words := strings.Fields(line); len(words) > 0 {
			names = append(names, words[0])
		}
	}
	return names
}

// IsMixed reports whether the last round has found this host's counts to be too little for the scheduler.
func (m *Host) IsMixed() bool { return hook.ReadNotes(m.Hook.NotesFile).Mixed }

// OtherRequests stands for the jobs that the server has booked here against a counter, and that have yet to arrive.
func (m *Host) OtherRequests(ctx context.Context, own place.Request) (others []place.Request) {
	const most = 16
	ctx, cancel := context.WithTimeout(ctx, ServerPatience)
	defer cancel()
	nodes, _ := m.Conf.List(ctx, "node "+m.Vnode)
	stored, _ := m.Store.Read()
	for _, name := range m.Defined() {
		c := m.Names.Counter(name)
		if c == "" || len(nodes) == 0 {
			continue
		}
		coming := client.Number(nodes[0].Values["resources_assigned."+name])
		if slices.Contains(own.Counters, c) {
			coming -= own.Count
		}
		for _, l := range stored.Leases {
			if l.Live() && slices.Contains(l.Counters, c) {
				coming -= len(l.GPUs)
			}
		}
		others = append(others, slices.Repeat([]place.Request{{Count: 1, Counters: []place.Counter{c}}}, min(max(coming, 0), most))...)
	}
	return others[:min(len(others), most)]
}
