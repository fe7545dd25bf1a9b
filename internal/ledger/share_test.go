package ledger

import (
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/install"
)

func TestDefaultsYieldToTheUserAndDoNotTravel(t *testing.T) {
	settings := func(a Assignment, environ ...string) (all []string, frameworks string) {
		all = a.Variables(install.Tree{}).Apply(environ)
		return all, strings.Join(slices.Sorted(slices.Values(slices.DeleteFunc(slices.Clone(all), func(entry string) bool {
			return !strings.HasPrefix(entry, "XLA_") && !strings.HasPrefix(entry, "TF_")
		}))), " ")
	}
	share := Assignment{Share: gpu.NewShare(10240, "a"), CardMiB: 81920}
	limited := share
	limited.Limited = true
	inShare, _ := settings(share)
	const on = "TF_FORCE_GPU_ALLOW_GROWTH=true "
	for want, c := range map[string]struct {
		a       Assignment
		environ []string
	}{
		on + "XLA_PYTHON_CLIENT_MEM_FRACTION=0.118 XLA_PYTHON_CLIENT_PREALLOCATE=false": {share, nil},
		on + "XLA_PYTHON_CLIENT_MEM_FRACTION=0.950 XLA_PYTHON_CLIENT_PREALLOCATE=false": {limited, inShare},
		on + "XLA_CLIENT_MEM_FRACTION=.1 XLA_PYTHON_CLIENT_PREALLOCATE=true": {
			share, []string{"XLA_CLIENT_MEM_FRACTION=.1", "XLA_PYTHON_CLIENT_PREALLOCATE=true"},
		},
		"": {Assignment{}, inShare},
	} {
		if _, got := settings(c.a, c.environ...); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if got := Inherited(inShare).Share; got != share.Share {
		t.Errorf("the share is read back as %v", got)
	}
}
