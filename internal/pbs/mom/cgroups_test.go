package mom

import (
	"testing"

	"github.com/gpulease/gpulease/internal/place"
)

func TestCgroupsConflicts(t *testing.T) {
	const (
		off    = `{"cgroup": {"devices": {"enabled": false}}}`
		wide   = `{"cgroup": {"devices": {"enabled": true, "allow": ["b *:* rwm", "c *:* rwm"]}}}`
		narrow = `{"cgroup": {"devices": {"enabled": true, "allow": ["c 1:* rwm", ["nvidiactl", "rwm", "*"]]}}}`
	)
	for _, c := range []struct {
		config       string
		resource     place.Resources
		split, works bool
	}{
		{narrow, "ngpus", false, true}, {narrow, "ngpus", true, false}, {narrow, "gpu", false, false},
		{wide, "gpu", true, true}, {off, "ngpus", false, false}, {off, "gpu", false, true},
	} {
		if problem, fix := ParseCgroups(c.config).Conflict(c.resource, c.split); (problem == "") != c.works || (fix == "") != c.works {
			t.Errorf("%+v: %q, %q", c, problem, fix)
		}
	}
}
