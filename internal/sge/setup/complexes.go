package setup

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// wantedComplexes adds what is missing, and lists the lines that it changed. per is the --per option.
func wantedComplexes(have client.Complexes, n client.Names, per string) (wanted client.Complexes, changed []string) {
	asked := map[string]client.Consumption{"job": client.PerJob, "slot": client.PerSlot}[per]
	how := cmp.Or(asked, have.Find(n.GPU).Consumption(), client.PerJob)
	entries := n.Definitions(how)
	for _, entry := range have {
		if n.Counter(entry.Name()) != "" && entry.Consumption() != client.NotConsumed {
			entries = append(entries, entry.AsConsumable(how))
		}
	}
	return withComplexes(have, entries)
}

// withComplexes adds the entries that are missing. Of those that exist, it changes only how a consumable is booked.
func withComplexes(have, entries client.Complexes) (wanted client.Complexes, changed []string) {
	wanted = have
	for _, entry := range entries {
		name, old, how := entry.Name(), wanted.Find(entry.Name()), entry.Consumption()
		switch {
		case old != nil && (how == client.NotConsumed || old.Consumption() == how):
			continue
		case old != nil:
			entry = old.AsConsumable(how)
		case len(have) > 0:
			entry = append(entry, have[0][len(entry):]...) // a later product's columns, as an ordinary complex has them
		}
		wanted, changed = wanted.With(name, entry), append(changed, entry.String())
	}
	return wanted, changed
}

func isCount(kind string) bool { return slices.Contains([]string{"INT", "DOUBLE", "RSMAP"}, kind) }

func compatibleTypes(have, want string) bool {
	return have == want || isCount(have) && isCount(want) || strings.HasSuffix(have, "STRING") && strings.HasSuffix(want, "STRING")
}

func (s Setup) complexStep(what string, lines []string, wanted client.Complexes) plan.Step {
	command := strings.Join(append([]string{"qconf -mc"}, lines...), "\n  ")
	return plan.Step{What: what, Command: command, Do: func(ctx context.Context) error {
		return loadFile(ctx, s.Client, "-Mc", "complexes", wanted.String())
	}}
}
