package job

import (
	"testing"

	"github.com/gpulease/gpulease/internal/sys/run"
)

func TestExitStatus(t *testing.T) {
	for site, want := range map[int]int{99: 99, 100: 100, 1: statusSite, 2: statusSite, -1: statusSite} {
		if got := exitStatus(siteError{&run.ExitError{Status: site}}, statusOK); got != want {
			t.Errorf("a site's script that ends with %d: got %d", site, got)
		}
	}
}
